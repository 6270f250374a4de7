# What scripts/render-kubernetes makes deploy/kubernetes from: two replicas that span nodes, and nothing else.
image: {registry: "", tag: ""}
existingSecret: phalanx
gateway: {enabled: false}
store: {enabled: false}
replica:
  spanning: {enabled: true}
