"""Lets verl's FSDP engine train on a CPU. verl imports this module because VERL_USE_EXTERNAL_MODULES names it."""

import functools

import torch
import verl.utils.distributed
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


class Device:
    """`torch.cpu`, with the functions that verl expects from `torch.cuda`. A CPU has no device memory to count."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def get_device_name(self, device=None):
        return "CPU"

    def empty_cache(self):
        pass

    def mem_get_info(self, device=None):
        return 0, 0

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated


@PlatformRegistry.register(platform="cpu")
class Platform(PlatformCUDA):
    """Like CUDA's, it asks Ray for one "GPU" for each rank. Ray only counts these, so it needs no real one."""

    device_name = vendor_name = "cpu"
    device_module = Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


set_platform(Platform())

# verl's default is "cpu:gloo,DEVICE:BACKEND". Here that names the CPU twice, which torch refuses.
verl.utils.distributed.initialize_global_process_group_ray = functools.partial(
    verl.utils.distributed.initialize_global_process_group_ray, backend="gloo"
)

# verl pins the reference model's weights, to copy them to a GPU faster. torch cannot pin memory without a GPU.
torch.Tensor.pin_memory = lambda tensor: tensor
