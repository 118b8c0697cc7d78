# One machine: Kafka, Redis, workers, Prometheus and Grafana. docs/deployment.md has the commands.
# Nothing here asks for a password, so every published port is on loopback.
name: memetag

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # it rotates, and the default driver does not

x-memetag: &memetag
  <<: *service
  image: memetag:cpu
  pull_policy: never  # it is built here, and an image of that name elsewhere is a stranger's
  init: true
  cap_drop: [ALL]
  env_file: [memetag.env]
  networks: [default, cache]

services:
  kafka:
    <<: *service
    image: apache/kafka:4.3.1
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # Or a producer that starts early would make a topic with a 1 MB limit and one partition.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 30s
      timeout: 30s
      start_period: 120s

  redis:
    <<: *service
    image: redis:8.2-alpine
    command: [redis-server, --save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]
    user: redis
    read_only: true
    cap_drop: [ALL]
    mem_limit: 768m
    networks: [cache]  # whoever can write to it can decide a verdict

  topics:
    <<: *memetag
    # Only one service builds the image: two that export one tag at once collide.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
      args: &build-args
        TORCH_INDEX: ${TORCH_INDEX:-}
        ENCODERS: ${ENCODERS:-}
    command: [topics, create, --partitions, "12"]
    restart: "no"
    read_only: true
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    <<: *memetag
    deploy:
      replicas: ${WORKERS:-1}
    read_only: true
    mem_limit: 4g
    volumes:
      - registry:/var/lib/memetag/registry:ro
      - /tmp  # on disk, since downloads wait there
    stop_grace_period: 60s  # 25 s to finish the posts in hand, and up to 30 s to close
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9464/readyz")
      interval: 15s
      timeout: 10s
      start_period: 120s
    depends_on:
      topics: {condition: service_completed_successfully}
      redis: {condition: service_started}

  # For `docker compose run --rm cli ARGS`. Only it and the trainer may write to the registry.
  cli:
    <<: *memetag
    profiles: [cli]
    command: [doctor]
    restart: "no"
    volumes:
      - registry:/var/lib/memetag/registry

  # The same with torch, for `docker compose run --rm trainer train ARGS`.
  trainer:
    <<: *memetag
    image: memetag:train
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: train
      args: *build-args
    profiles: [cli]
    command: [doctor]
    restart: "no"
    environment:
      HF_HUB_OFFLINE: "0"  # training fetches models that no worker needs
    volumes:
      - registry:/var/lib/memetag/registry
      - store:/var/cache/memetag  # so that a second run encodes only what is new
      - hub:/var/cache/huggingface

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
    cap_drop: [ALL]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone who reaches it may look, and there is no account, so no admin/admin either.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/memetag.json
    cap_drop: [ALL]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

networks:
  cache:
    internal: true

volumes:
  kafka:
  registry:
  store:
  hub:
  prometheus:
