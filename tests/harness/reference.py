"""The oracle: the engine's methods, in plain PyTorch on the global batch."""

import contextlib
import math

import torch
from torch import nn


def tensors_in(inputs):
    if isinstance(inputs, torch.Tensor):
        return [inputs]
    if isinstance(inputs, nn.Module):
        return list(inputs.parameters())
    return [tensor for item in inputs for tensor in tensors_in(item)]


class Reference(nn.Module):
    def __init__(self, module, optimizer, scheduler, config):
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, scheduler
        self.gas, self.threshold = self.settings_in(config)
        self.count = 0
        self.clipped = False
        self.ended = None

    @staticmethod
    def settings_in(config):
        """All that a reference takes from a DeepSpeed config."""
        return config["gradient_accumulation_steps"], config.get("gradient_clipping")

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def backward(self, loss, retain_graph=False, scale_wrt_gas=True, *, inputs=None):
        loss = loss / self.gas if scale_wrt_gas else loss
        if inputs is not None:
            inputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
        loss.backward(retain_graph=retain_graph, inputs=inputs)
        self.ended = None
        return loss

    def start_phases(self):
        pass

    def accumulation_boundary(self, force=False):
        self.count = 0 if force else (self.count + 1) % self.gas
        self.ended = self.count == 0
        return self.ended

    def clip_grad_norm_(self, max_norm=None, norm_type=2.0, *, params=None):
        max_norm = max_norm or self.threshold or math.inf
        if max_norm == math.inf:
            return self.grad_norm(norm_type, params=params)
        self.clipped = True
        return nn.utils.clip_grad_norm_(self._chosen(params), max_norm, norm_type)

    def optimizer_step(self, *, step_scheduler=True):
        self.count, self.clipped = 0, False
        grads = self._grads(None)
        if not grads or not all(grad.isfinite().all() for grad in grads):
            return False
        self.optimizer.step()
        if step_scheduler:
            self.scheduler_step()
        return True

    def scheduler_step(self):
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()

    def zero_grad(self, set_to_none=True):
        self.clipped = False
        self.module.zero_grad(set_to_none)

    def step(self):
        if self.accumulation_boundary() if self.ended is None else self.ended:
            if not self.clipped:
                self.clip_grad_norm_(1.0 if self.threshold is None else self.threshold)
            self.optimizer_step()
            self.zero_grad()
        self.ended = None

    def grad_norm(self, norm_type=2.0, *, params=None):
        return nn.utils.get_total_norm(self._grads(params), norm_type)

    def grad_norms(self, norm_type=2.0):
        named = self.module.named_parameters()
        return {name: self.grad_norm(norm_type, params=param) for name, param in named if param.requires_grad}

    def clip_grad_value_(self, clip_value, *, params=None):
        self.clipped = True
        for grad in self._grads(params):
            grad.clamp_(-clip_value, clip_value)

    def scale_grads_(self, factor, *, params=None):
        for grad in self._grads(params):
            grad.mul_(factor)

    def get_grad(self, param):
        return None if param.grad is None else param.grad.clone()

    def set_grad(self, param, value):
        param.grad = None if value is None else value.to(param.device, copy=True)

    def gathered_grads(self, params=None):
        return contextlib.nullcontext()

    def gathered_optimizer_state(self, params=None):
        return contextlib.nullcontext()

    def keep_gathered(self, params=None):
        return contextlib.nullcontext()

    def _chosen(self, params):
        return tensors_in(self.module if params is None else params)

    def _grads(self, params):
        return [param.grad for param in self._chosen(params) if param.grad is not None]
