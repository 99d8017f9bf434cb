apiVersion: v2
name: matchyard
description: Remote execution for builds and device labs
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
