# Engines are not baked in: they install into the cache volume, built for the hardware they find.
FROM python:3.11.14-slim-bookworm AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY engines /src/engines
COPY gateway /src/gateway
RUN python -m venv /opt/gearshift \
 && /opt/gearshift/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.11.14-slim-bookworm AS cpu
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --home-dir /var/lib/gearshift gearshift \
 && install -d -o gearshift -g gearshift /var/cache/gearshift /var/lib/gearshift
COPY --from=build /opt/gearshift /opt/gearshift
ENV PATH=/opt/gearshift/bin:$PATH \
    GEARSHIFT_CACHE_DIR=/var/cache/gearshift \
    GEARSHIFT_STATE_DIR=/var/lib/gearshift \
    XDG_CACHE_HOME=/var/cache/gearshift
USER 10001
WORKDIR /var/lib/gearshift
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["gearshift"]
CMD ["serve", "--config", "/etc/gearshift/gearshift.yaml"]

# The container toolkit mounts the driver and each engine brings its own CUDA libraries, so all
# that is missing is a compiler, with which vLLM and ExLlama build kernels as they start.
FROM cpu AS nvidia
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

# Last, so that a build with no --target gives the small image.
FROM cpu
