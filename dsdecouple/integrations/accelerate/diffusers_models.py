"""The patch on the `dtype` of diffusers' models, in which pipelines draw their noise."""

from dsdecouple.activation.patches import Getter, Wrap
from dsdecouple.backend.precision import given_dtype_of

PATCHES = [Wrap("diffusers.models.modeling_utils", "ModelMixin.dtype", given_dtype_of, Getter)]
