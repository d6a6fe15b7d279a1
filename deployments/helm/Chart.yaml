apiVersion: v2
name: airlock
description: Self-hosted microVM sandboxes for AI agents
type: application
version: 0.1.0
# Earlier releases put no node's name into a pod's token.
kubeVersion: ">=1.30.0-0"
