"""Plain data, which all the layers above share."""

from jax_rocm_ar._src.model.call import Call, Choice, Step, Unsuitable, carrier_dtype
from jax_rocm_ar._src.model.catalogue import ENUMS, LIMITS, RECORDS, Named
from jax_rocm_ar._src.model.operation import OPERATIONS, Groups, Operation, collectives, register
from jax_rocm_ar._src.model.options import Options
from jax_rocm_ar._src.model.topology import LINKS, Machine, Member, Pair, Rule, Table, Topology
