"""Loops over a generator and a discriminator."""

import torch.nn.functional as F

import dsdecouple
from tests.harness import models
from tests.harness.parity import batch, update
from tests.harness.reference import Reference, tensors_in


def generator():
    return models.Net(outputs=5)


def pair(generator_setup, discriminator_setup=None, *, g=None, d=None, **both):
    """Specs for `check_many`."""
    return (
        (generator_setup, {"model": generator, "seed": 1, **both, **(g or {})}),
        (discriminator_setup or generator_setup, {"seed": 2, **both, **(d or {})}),
    )


def generator_loss(g, d, number):
    return F.softplus(-d(g(batch(g, number)))).mean()


def discriminator_loss(d, fake, number):
    return F.softplus(-d(batch(d, 50 + number) + 1)).mean() + F.softplus(d(fake)).mean()


def train_generator(g, d, number):
    g.backward(generator_loss(g, d, number), inputs=g)
    return update(g, 0.4)


def train_discriminator(g, d, number):
    d.backward(discriminator_loss(d, g(batch(g, 20 + number)), number), inputs=d)
    return update(d, 0.4)


def generator_first(g, d):
    return [(train_generator(g, d, number), train_discriminator(g, d, number)) for number in range(6)]


def discriminator_first(g, d):
    return [(train_discriminator(g, d, number), train_generator(g, d, number)) for number in range(6)]


def dcgan_tutorial(g, d):
    """No inputs=: the generator's backward reaches the discriminator after its update."""
    for number in range(3):
        d.zero_grad()
        d.backward(F.softplus(-d(batch(d, 50 + number) + 1)).mean())
        fake = g(batch(g, number))
        d.backward(F.softplus(d(fake.detach())).mean())
        d.optimizer_step()
        g.zero_grad()
        g.backward(F.softplus(-d(fake)).mean())
        g.optimizer_step()
    return d.grad_norm()


def backward_into(loss, engines, *, caller=None, name_inputs=True, tensors=(), **kwargs):
    """One loss into several engines, each with its own divisor."""
    if not isinstance(engines[0], Reference):
        inputs = [*engines, *tensors] if name_inputs else None
        (dsdecouple if caller is None else caller).backward(loss, inputs=inputs, **kwargs)
        return
    for engine in engines:
        engine.backward(loss, retain_graph=True, inputs=engine)
    if tensors:
        (loss / (1 if caller is None else caller.gas)).backward(inputs=tensors_in(tensors))
