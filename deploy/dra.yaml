# The device class that claims name, and all that the DRA driver may do.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: tpud.local
spec:
  selectors:
    - cel: {expression: device.driver == "tpud.local"}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tpud-dra
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tpud-dra
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tpud-dra
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tpud-dra}
subjects:
  - {kind: ServiceAccount, name: tpud-dra, namespace: kube-system}
---
# A role cannot say that each node's driver may write only that node's chips.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tpud-dra
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == "system:serviceaccount:kube-system:tpud-dra"
  variables:
    - name: spec
      expression: '(request.operation == "DELETE" ? oldObject : object).spec'
    - name: nodes
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])
  validations:
    - expression: variables.spec.driver == "tpud.local" && variables.spec.?nodeName.orValue("") in variables.nodes
      message: the driver may publish only its own node's chips
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tpud-dra
spec:
  policyName: tpud-dra
  validationActions: [Deny]
