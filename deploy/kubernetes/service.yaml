apiVersion: v1
kind: Service
metadata:
  name: gpuloom
  labels:
    app.kubernetes.io/name: gpuloom
spec:
  selector:
    app.kubernetes.io/name: gpuloom
  ports:
    - name: http
      port: 5000
      targetPort: http
