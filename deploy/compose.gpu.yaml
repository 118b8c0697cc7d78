# Goes after compose.yaml, to give the workers an NVIDIA card.
services:
  worker:
    image: memetag:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cuda
      args:
        ENCODERS: ${ENCODERS:-}
    mem_limit: 26g  # for up to 6 model processes
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
