// Tensors' metadata, errors, guards and threads.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/Scalar.h>

#include "../slim/bridge.h"

#define RLKERNEL_SCALAR_TYPE(name, number) static_assert(static_cast<int>(c10::ScalarType::name) == number);
#include "../slim/scalar_types.def"
static_assert(static_cast<int>(c10::kCPU) == 0 && static_cast<int>(c10::kCUDA) == 1);
static_assert(static_cast<int>(c10::kStrided) == 0 && static_cast<int>(c10::MemoryFormat::ChannelsLast3d) == 3);
static_assert(sizeof(at::TensorBase) == sizeof(rlkernel::Handle));

namespace rlkernel {

struct Scope {
  virtual ~Scope() = default;
};

namespace {

template <class Guard>
struct Held : Scope {
  template <class Setting>
  explicit Held(Setting setting) : guard(setting) {}
  Guard guard;
};

const at::TensorBase& real(const Handle& tensor) {
  static const at::TensorBase undefined;
  return tensor.impl ? reinterpret_cast<const at::TensorBase&>(tensor) : undefined;
}

c10::Device real(Place device) { return {static_cast<c10::DeviceType>(device.type), device.index}; }
Place place(c10::Device device) { return {static_cast<int8_t>(device.type()), device.index()}; }
Handle owned(at::TensorBase tensor) { return {tensor.defined() ? tensor.unsafeReleaseTensorImpl() : nullptr}; }

}  // namespace

Handle retain(const Handle& tensor) { return owned(real(tensor)); }

void release(Handle& tensor) {
  reinterpret_cast<at::TensorBase&>(tensor).reset();
  tensor.impl = nullptr;
}

int64_t dim(const Handle& tensor) { return real(tensor).dim(); }
int64_t numel(const Handle& tensor) { return real(tensor).numel(); }
int64_t size(const Handle& tensor, int64_t dim) { return real(tensor).size(dim); }
int64_t stride(const Handle& tensor, int64_t dim) { return real(tensor).stride(dim); }
int64_t storage_offset(const Handle& tensor) { return real(tensor).storage_offset(); }
const int64_t* sizes(const Handle& tensor) { return real(tensor).sizes().data(); }
const int64_t* strides(const Handle& tensor) { return real(tensor).strides().data(); }
int8_t scalar_type(const Handle& tensor) { return static_cast<int8_t>(real(tensor).scalar_type()); }
int8_t layout(const Handle& tensor) { return static_cast<int8_t>(real(tensor).layout()); }
Place device(const Handle& tensor) { return place(real(tensor).device()); }
bool is_on(const Handle& tensor, int8_t type) { return type ? real(tensor).is_cuda() : real(tensor).is_cpu(); }
bool is_dense(const Handle& tensor) { return real(tensor).is_non_overlapping_and_dense(); }
int64_t version(const Handle& tensor) { return real(tensor)._version(); }
bool requires_grad(const Handle& tensor) { return real(tensor).requires_grad(); }
void set_requires_grad(const Handle& tensor, bool wanted) { real(tensor).set_requires_grad(wanted); }

int8_t suggest_memory_format(const Handle& tensor, bool exact) {
  return static_cast<int8_t>(real(tensor).suggest_memory_format(exact));
}

bool is_contiguous(const Handle& tensor, int8_t format) {
  return real(tensor).is_contiguous(static_cast<c10::MemoryFormat>(format));
}

Handle contiguous(const Handle& tensor, int8_t format) {
  return owned(real(tensor).contiguous(static_cast<c10::MemoryFormat>(format)));
}

void* data(const Handle& handle, int8_t type, bool writable) {
  const at::TensorBase& tensor = real(handle);
  const auto wanted = static_cast<c10::ScalarType>(type);
  TORCH_CHECK(type == kAnyType || tensor.scalar_type() == wanted,
              "expected scalar type ", wanted, " but found ", tensor.scalar_type());
  return writable ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
}

void convert(const Value& value, int8_t type, void* out) {
  const auto scalar = value.kind == Value::Double ? c10::Scalar(value.real) : c10::Scalar(value.integer);
  switch (static_cast<c10::ScalarType>(type)) {
#define RLKERNEL_CONVERT(T, name)             \
  case c10::ScalarType::name:                 \
    *static_cast<T*>(out) = scalar.to##name(); \
    return;
    AT_FORALL_SCALAR_TYPES_AND3(Bool, Half, BFloat16, RLKERNEL_CONVERT)
    RLKERNEL_CONVERT(uint16_t, UInt16)
    RLKERNEL_CONVERT(uint32_t, UInt32)
    RLKERNEL_CONVERT(uint64_t, UInt64)
    default:
      fail(Failure::Type, "a scalar cannot be converted to this type");
  }
}

int8_t default_type() { return static_cast<int8_t>(c10::get_default_dtype_as_scalartype()); }
size_t element_size(int8_t type) { return c10::elementSize(static_cast<c10::ScalarType>(type)); }
bool is_floating(int8_t type) { return c10::isFloatingType(static_cast<c10::ScalarType>(type)); }
const char* type_name(int8_t type) { return c10::toString(static_cast<c10::ScalarType>(type)); }
Place parse_device(const char* text) { return place(c10::Device(text)); }
void device_name(Place device, char* out, size_t room) { snprintf(out, room, "%s", real(device).str().c_str()); }

void type_meta_name(int8_t type, char* out, size_t room) {
  const auto name = caffe2::TypeMeta::fromScalarType(static_cast<c10::ScalarType>(type)).name();
  snprintf(out, room, "%.*s", static_cast<int>(name.size()), name.data());
}

void fail(Failure kind, const char* message) {
  TORCH_CHECK_VALUE(kind != Failure::Value, message);
  TORCH_CHECK_TYPE(kind != Failure::Type, message);
  TORCH_CHECK_INDEX(kind != Failure::Index, message);
  TORCH_CHECK_NOT_IMPLEMENTED(kind != Failure::NotImplemented, message);
  C10_THROW_ERROR(Error, message);
}

void warn(const char* message) { TORCH_WARN(message); }

Scope* enter_grad_mode(bool enabled) { return new Held<c10::AutoGradMode>(enabled); }
Scope* enter_inference_mode(bool enabled) { return new Held<c10::InferenceMode>(enabled); }
Scope* enter_device(Place device) { return new Held<c10::DeviceGuard>(real(device)); }
void leave(Scope* scope) { delete scope; }

int thread_count() { return at::get_num_threads(); }
int thread_number() { return at::get_thread_num(); }
void set_thread_count(int count) { at::set_num_threads(count); }
void set_thread_number(int number) { at::internal::set_thread_num(number); }
bool in_parallel_region() { return at::in_parallel_region(); }
void start_threads() { at::internal::lazy_init_num_threads(); }

}  // namespace rlkernel
