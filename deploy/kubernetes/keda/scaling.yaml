apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: memetag-worker
spec:
  scaleTargetRef: {name: memetag-worker}
  # Never 0: the workers also read feedback and retry links, which this lag does not count.
  minReplicaCount: 2
  maxReplicaCount: 12
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each change is a rebalance, in which every worker stops to finish its posts.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Percent, value: 100, periodSeconds: 120}]
        # Workers that only just keep up also have no lag, so they leave one at a time.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: MEMETAG_BROKERS
        consumerGroupFromEnv: MEMETAG_GROUP
        topicFromEnv: MEMETAG_POSTS_TOPIC
        lagThreshold: "200"  # for each worker: about a minute of new memes on 2 cores
        offsetResetPolicy: earliest
        version: 2.1.0  # KEDA's default is 1.0.0, and Kafka 4 needs clients of 2.1 or later
