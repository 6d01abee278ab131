# The server and the schedule. Settings and secrets come from the environment, or from a file .env, which git ignores.
x-sidmill: &sidmill
  build:
    context: .
    args:
      USER_ID: ${USER_ID:-1000}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *sidmill
    environment:
      SIDMILL_TOKEN: ${SIDMILL_TOKEN:?Set it to the token that callers of the server must send}
      WORKERS: ${WORKERS:-2}
      ARGS: --log-json
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - ./releases:/opt/sidmill/releases:ro # and so none of the customers' data
      - cache:/home/sidmill/.cache
    stop_grace_period: 20s

  schedule:
    <<: *sidmill
    command: [schedule]
    working_dir: /project
    environment: # one with no value is passed on if it is set. Add any that params.yaml names as $NAME.
      SIDMILL_METRICS: 0.0.0.0:4300
      AWS_ACCESS_KEY_ID:
      AWS_ENDPOINT_URL:
      AWS_SECRET_ACCESS_KEY:
      HF_TOKEN:
      MLFLOW_TRACKING_PASSWORD:
      MLFLOW_TRACKING_URI:
      MLFLOW_TRACKING_USERNAME:
      PREFECT_API_AUTH_STRING:
      PREFECT_API_URL:
    ports: ["127.0.0.1:4300:4300"]
    volumes:
      - .:/project
      - cache:/home/sidmill/.cache
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4300/metrics')"]
      start_period: 5m
    stop_grace_period: 150s # training saves before it stops

volumes:
  cache: # text encoders and their vectors
