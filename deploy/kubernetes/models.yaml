# The volume of model folders, which every pod reads. Add a storageClassName that several nodes can mount.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpuloom-models
  labels:
    app.kubernetes.io/name: gpuloom
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
