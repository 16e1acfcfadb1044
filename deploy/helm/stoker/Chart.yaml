apiVersion: v2
name: stoker
description: Replicas of the Stoker model server behind a Service
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
