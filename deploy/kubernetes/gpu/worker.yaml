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
          # A core for the worker, and one for each of 6 model processes that keep the card fed.
          # Each of those needs 4Gi of the limit, after 1Gi for heavy posts, and 4Gi on the card.
          resources:
            requests: {cpu: "7", memory: 26Gi}
            limits: {cpu: "7", memory: 26Gi, nvidia.com/gpu: 1}
