# Installs the wheel "$1", and starts the server once to precompile its kernels.
set -eu

pip install --no-cache-dir --no-deps "$1"

# Without a built-in model, the server would compile nothing.
set -- /opt/dragoman/lib/python*/site-packages/dragoman/models/*/manifest.json
[ -e "$1" ] || exit 0

cache_directory=$(mktemp -d)
log_path=$cache_directory/log
HOME=$cache_directory DRAGOMAN_CACHE=$cache_directory dragoman serve \
    --device=cpu --workers=1 --linger-seconds=0 \
    --host=127.0.0.1 --port=0 --http-port=0 --health-port=0 2>"$log_path" &
server_pid=$!
until grep -qs "serving gRPC" "$log_path"; do
    kill -0 "$server_pid" 2>/dev/null || { cat "$log_path" >&2; exit 1; }
    sleep 1
done
kill "$server_pid"
wait "$server_pid"

# Only the kernels are kept. The compiled graphs are large, and fast to rebuild.
mv "$cache_directory/kernels" /opt/dragoman/kernels
chmod -R a+rX /opt/dragoman/kernels
rm -r "$cache_directory"
