# Any one chip.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-chip
spec:
  spec:
    devices:
      requests:
        - {name: chips, exactly: {deviceClassName: tpud.local, count: 1}}
---
# Two chips that libtpu can open together.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-chips
spec:
  spec:
    devices:
      requests:
        - {name: chips, exactly: {deviceClassName: tpud.local, count: 2}}
      constraints:
        - matchAttribute: tpud.local/pair
---
# Four such chips, which is all of most hosts.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-chips
spec:
  spec:
    devices:
      requests:
        - {name: chips, exactly: {deviceClassName: tpud.local, count: 4}}
      constraints:
        - matchAttribute: tpud.local/quad
---
# All of a host that has four, for a job that has a pod on every host of the slice.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: host-of-slice
spec:
  spec:
    devices:
      requests:
        - {name: chips, exactly: {deviceClassName: tpud.local, count: 4}}
      config:
        - opaque: {driver: tpud.local, parameters: {wholeSlice: true}}
---
apiVersion: v1
kind: Pod
metadata:
  name: count-devices
spec:
  restartPolicy: Never
  tolerations:
    - {key: google.com/tpu, operator: Exists}
  resourceClaims:
    - {name: tpu, resourceClaimTemplateName: two-chips}
  containers:
    - name: main
      image: python:3.13
      command: [sh, -c, "pip install 'jax[tpu]' && python -c 'import jax; print(jax.devices())'"]
      resources:
        claims: [{name: tpu}]
