# One image for the server and the schedule. It holds no data and no secret: compose.yaml mounts the project.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git make \
    && rm -rf /var/lib/apt/lists/*

# The versions are those of requirements.lock. For a team's S3 and PostgreSQL, add the target `team`.
WORKDIR /opt/sidmill
COPY Makefile requirements.lock ./
COPY vendor vendor
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 make .venv/installed-run TORCH_BACKEND=cpu

# The user must own the project's folder.
ARG USER_ID=1000
RUN useradd --no-log-init --create-home --uid "$USER_ID" sidmill && install -d -o sidmill /home/sidmill/.cache
USER $USER_ID

EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["make", "VENV=/opt/sidmill/.venv"]
CMD ["serve", "HOST=0.0.0.0", "PORT=8000"]
