// What autograd and attention ask of a GPU that holds only fake tensors. No kernel runs and nothing is allocated.
#include <ATen/SDPBackend.h>
#include <ATen/core/TensorBase.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/DispatchStub.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <new>

namespace at::native {
// Torch's header declares these with `Tensor`, which adds no data to `TensorBase` and triples the time to compile.
using Choice = int64_t (*)(
    const TensorBase&, const TensorBase&, const TensorBase&, const std::optional<TensorBase>&, double, bool,
    std::optional<double>, bool);
DECLARE_DISPATCH(Choice, _fused_sdp_choice_stub)
}  // namespace at::native

namespace {

using at::SDPBackend;
using at::TensorBase;
using c10::Device;
using c10::Stream;

c10::DeviceIndex current_index = 0;
SDPBackend preferred = SDPBackend::flash_attention;

struct IdleDevices final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  Device getDevice() const override { return {c10::kCUDA, current_index}; }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStream(Device device) const noexcept override { return getDefaultStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct ReadyHooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

// The preferred kernel if it takes these arguments, and otherwise the one that a GPU falls back on.
int64_t choose_kernel(
    const TensorBase& query, const TensorBase& key, const TensorBase&, const std::optional<TensorBase>& mask, double,
    bool, std::optional<double>, bool) {
  const bool is_narrow = query.scalar_type() == at::kBFloat16 || query.scalar_type() == at::kHalf;
  SDPBackend kernel = SDPBackend::efficient_attention;
  if (query.dim() != 4 || query.scalar_type() == at::kDouble) {
    kernel = SDPBackend::math;
  } else if (preferred == SDPBackend::flash_attention && is_narrow && !mask) {
    kernel = preferred;
  } else if (preferred == SDPBackend::cudnn_attention && is_narrow && !(mask && mask->requires_grad())) {
    kernel = preferred;
  } else if (query.sym_size(1) != key.sym_size(1)) {
    kernel = SDPBackend::math;
  }
  return static_cast<int64_t>(kernel);
}

}  // namespace

extern "C" void install(int device_index) {
  current_index = device_index;
  c10::impl::registerDeviceGuard(c10::kCUDA, new IdleDevices);
  // Torch picks its hooks once, while it is imported, so registering others is too late. These take their place.
  static_assert(sizeof(ReadyHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) ReadyHooks;
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_kernel);
}

extern "C" void prefer_attention(int kernel) { preferred = static_cast<SDPBackend>(kernel); }
