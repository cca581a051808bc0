// Translates standard input, one line per request: node translate.js dns:///dragoman:50051
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { parseArgs, promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const REQUEST_TIMEOUT_MS = 30_000;
const LOOPBACK_TARGET = /^(ipv4:|dns:\/*)?((localhost|127\.0\.0\.1|\[::1\]):\d+,?)+$/;

const resolvePath = (path) => fileURLToPath(new URL(path, import.meta.url));
const definitions = loadSync(
  [resolvePath("../../proto/dragoman/v1/translation.proto"), resolvePath("google_rpc.proto")],
  { longs: Number, defaults: true },
);
const { TranslationService } = grpc.loadPackageDefinition(definitions).dragoman.v1;

// Returns a failed call's status, retry hint and details. gRPC has already exhausted its retries.
function describeError(error) {
  const description = { status: grpc.status[error.code], message: error.details };
  const [pushback] = error.metadata.get("grpc-retry-pushback-ms");
  if (pushback) description.pushbackMs = Number(pushback);
  for (const bytes of error.metadata.get("grpc-status-details-bin")) {
    for (const detail of definitions["google.rpc.Status"].deserialize(bytes).details) {
      const type = detail.type_url.split("/").at(-1);
      description[type] = definitions[type]?.deserialize(detail.value);
    }
  }
  return description;
}

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: { model: { type: "string" }, "no-retries": { type: "boolean" } },
});
const serviceConfigPath = resolvePath("../../proto/dragoman/v1/service_config.json");
const target = positionals[0] ?? "127.0.0.1:50051";
const client = new TranslationService(
  target,
  grpc.credentials.createInsecure(),
  {
    "grpc.service_config": readFileSync(serviceConfigPath, "utf8"),
    "grpc.enable_retries": options["no-retries"] ? 0 : 1,
    // Only a call that fits in this buffer is retried.
    "grpc.per_rpc_retry_buffer_size": 8 << 20,
    // The default of 30 seconds between DNS lookups is too long for a rolling update.
    "grpc.dns_min_time_between_resolutions_ms": 1000,
  },
);
const translate = promisify(client.translate).bind(client);
const metadata = new grpc.Metadata();
if (process.env.DRAGOMAN_API_KEY) {
  if (!LOOPBACK_TARGET.test(target) && process.env.DRAGOMAN_ALLOW_PLAINTEXT_KEYS !== "true") {
    throw new Error("the API key would be sent unencrypted; use grpc.credentials.createSsl()");
  }
  metadata.set("authorization", `Bearer ${process.env.DRAGOMAN_API_KEY}`);
}

for await (const line of createInterface({ input: process.stdin })) {
  const request = { texts: [line], model: options.model };
  try {
    const deadline = Date.now() + REQUEST_TIMEOUT_MS;
    const response = await translate(request, metadata, { deadline });
    console.log(response.translations[0].text);
  } catch (error) {
    console.error(JSON.stringify(describeError(error)));
    console.log();
    process.exitCode = 1;
  }
}
client.close();
