# GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up --build
name: dragoman

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  dragoman:
    <<: *hardened
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    environment:
      # The ports are published only on loopback. Configure API keys before exposing them.
      DRAGOMAN_ALLOW_UNAUTHENTICATED: "true"
      DRAGOMAN_MAX_CACHE_MIB: "512"
      DRAGOMAN_MAX_STATE_MIB: "1024"
      DRAGOMAN_WORKERS: "2"
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    tmpfs: ["/tmp:mode=1777"]
    mem_limit: 2g
    # Must exceed the server's linger_seconds plus shutdown_seconds.
    stop_grace_period: 30s

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/dragoman/files/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the Grafana user admin}
      # These disable Grafana's telemetry and its other outbound requests.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: ["/tmp:mode=1777"]
    volumes:
      - ./compose/datasource.yml:/etc/grafana/provisioning/datasources/dragoman.yml:ro
      - ./compose/dashboards.yml:/etc/grafana/provisioning/dashboards/dragoman.yml:ro
      - ./helm/dragoman/files/dashboard.json:/etc/grafana/dashboards/dragoman.json:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
