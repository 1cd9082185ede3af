# envserver beside an inference server. docs/reference/deploying.md lists the variables.
#
#   docker compose up --wait                        vLLM, on this host's GPUs
#   COMPOSE_PROFILES=cpu docker compose up --wait   the embedded model
#   docker compose cp keys:/keys/trainer/trainer.key .

name: envserver

x-envserver: &envserver
  image: ${IMAGE:-envserver:local}
  pull_policy: never # the keys service builds it
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 30m # downloads

x-inference: &inference
  networks:
    default:
      aliases: [inference]
  ports: ["127.0.0.1:${INFERENCE_PORT:-8000}:8000"]

services:
  keys:
    <<: *envserver
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, EXTRAS]
      network: ${BUILD_NETWORK:-default}
    restart: "no"
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        cd /keys
        [ -s broker/server.key ] && [ -s worker/worker.key ] && [ -s trainer/trainer.key ] && exit
        rm -f trainer/trainer.key # written last, so that a run that is cut short starts again
        envserver keys /tmp/new --client trainer --worker worker
        mv /tmp/new/server.key /tmp/new/*.allow broker/
        mv /tmp/new/worker.key worker/
        mv /tmp/new/trainer.key trainer/
    volumes:
      - broker-keys:/keys/broker
      - worker-key:/keys/worker
      - trainer-key:/keys/trainer

  broker:
    <<: *envserver
    command: [serve]
    environment:
      ENVSERVER_TASKSET: ${TASKSET:-reverse-text}
      ENVSERVER_INFERENCE_URL: ${INFERENCE_URL:-http://inference:8000/v1}
      ENVSERVER_WORKERS: "0"
      ENVSERVER_BIND: 0.0.0.0:5000
      ENVSERVER_WORKER_BIND: 0.0.0.0:5001
      ENVSERVER_METRICS_BIND: 0.0.0.0:9090
      ENVSERVER_KEYS: /keys/broker
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:${BROKER_PORT:-5000}:5000
      - 127.0.0.1:${METRICS_PORT:-9090}:9090
    volumes: [broker-keys:/keys/broker:ro]
    depends_on:
      keys: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, envserver-probe, http://127.0.0.1:9090/healthz] # /readyz waits for workers, which wait for this
    stop_grace_period: 630s # broker.drain-wait, and time to clean up

  worker:
    <<: *envserver
    command: [worker]
    environment:
      ENVSERVER_CONNECT: broker:5001
      ENVSERVER_KEY: /keys/worker/worker.key
      HF_TOKEN:
      OPENAI_API_KEY: ${INFERENCE_KEY:-}
    volumes:
      - worker-key:/keys/worker:ro
      - cache:/cache
    depends_on: # also the order of stopping: workers drain while the model is still there
      broker: { condition: service_healthy }
      vllm: { condition: service_healthy, required: false }
      embedded: { condition: service_healthy, required: false }
    healthcheck:
      <<: *health
      test: [CMD, envserver-probe, http://broker:9090/metrics, --joined]
    stop_grace_period: 630s

  vllm:
    <<: *inference
    profiles: ["", gpu] # "" is the profile when none is named
    image: ${VLLM_IMAGE:-vllm/vllm-openai:latest}
    entrypoint: [vllm, serve]
    command: >-
      ${MODEL:-Qwen/Qwen3-0.6B} --host 0.0.0.0 --port 8000 --logprobs-mode processed_logprobs
      --enable-auto-tool-choice --tool-call-parser hermes ${VLLM_FLAGS:-}
    environment:
      HF_TOKEN:
    volumes: [vllm-cache:/root/.cache] # its own, since it writes as root
    shm_size: 16gb
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]

  embedded:
    <<: [*envserver, *inference]
    profiles: [cpu]
    command: [model, --listen, 0.0.0.0:8000, --insecure]
    environment:
      ENVSERVER_MODEL: ${MODEL:-}
      HF_TOKEN:
    volumes: [cache:/cache]
    healthcheck:
      <<: *health
      test: [CMD, envserver-probe, http://127.0.0.1:8000/health]

volumes:
  broker-keys:
  worker-key:
  trainer-key:
  cache:
  vllm-cache:
