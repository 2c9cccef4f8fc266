# docker compose -f docker-compose.yml -f docker-compose.nvidia.yml up --detach --wait --build
# Needs the NVIDIA Container Toolkit.
services:
  gateway:
    build: {target: nvidia}
    shm_size: 8gb # vLLM's processes talk through shared memory; Docker's 64 MB is too little
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
