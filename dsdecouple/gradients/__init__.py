"""The one place that knows where each DeepSpeed optimizer wrapper keeps its gradients."""
