apiVersion: apps/v1
kind: Deployment
metadata:
  name: memetag-worker
spec:
  strategy:
    # An extra pod would wait for ever if there is no spare card.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: memetag:cuda
          # Decoding and cutting out lines stay on the CPU, and have to keep the card fed.
          resources:
            requests: {cpu: "7", memory: 8Gi}
            limits: {cpu: "7", memory: 12Gi, nvidia.com/gpu: 1}
