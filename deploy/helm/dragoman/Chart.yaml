apiVersion: v2
name: dragoman
description: Neural translation over gRPC. The built-in model weights are for non-commercial use only.
type: application
version: 0.1.0
appVersion: 0.1.0
# Required for gRPC probes, and for the disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
keywords: [translation, grpc, inference]
