// Calls any ATen operator through the dispatcher, so that dispatch modes and autograd see it as they always do.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include "tensors.h"

namespace rlkernel {
namespace {

template <class T>
c10::ArrayRef<T> list(const Value& value) {
  return {static_cast<const T*>(value.items), value.size};
}

c10::IValue boxed(const Value& value) {
  switch (value.kind) {
    case Value::Bool:
      return value.integer != 0;
    case Value::Int:
      return value.integer;
    case Value::Double:
      return value.real;
    case Value::Tensor:
      return real(value.tensor);
    case Value::Device:
      return real(value.device);
    case Value::Text:
      return std::string(static_cast<const char*>(value.items), value.size);
    case Value::Ints:
      return list<int64_t>(value);
    case Value::Doubles:
      return list<double>(value);
    case Value::Tensors: {
      c10::List<at::Tensor> tensors;
      for (const Handle& tensor : list<Handle>(value)) tensors.push_back(at::Tensor(real(tensor)));
      return tensors;
    }
    default:
      return {};
  }
}

Value unboxed(c10::IValue&& result) {
  Value value{};
  if (result.isTensor()) {
    value.kind = Value::Tensor, value.tensor = owned(std::move(result).toTensor());
  } else if (result.isDouble()) {
    value.kind = Value::Double, value.real = result.toDouble();
  } else if (result.isBool()) {
    value.kind = Value::Bool, value.integer = result.toBool();
  } else if (result.isList()) {
    const auto tensors = result.toListRef();
    auto* handles = new Handle[tensors.size()];
    for (size_t index = 0; index < tensors.size(); ++index) handles[index] = owned(tensors[index].toTensor());
    value.kind = Value::Tensors, value.items = handles, value.size = tensors.size();
  } else if (!result.isNone()) {
    value.kind = Value::Int, value.integer = result.toInt();
  }
  return value;
}

}  // namespace

void call(Operator& op, const Value* arguments, size_t count, Value* results) {
  void* found = __atomic_load_n(&op.found, __ATOMIC_ACQUIRE);
  if (!found) {
    found = new c10::OperatorHandle(c10::Dispatcher::singleton().findSchemaOrThrow(op.name, op.overload));
    __atomic_store_n(&op.found, found, __ATOMIC_RELEASE);
  }
  torch::jit::Stack stack;
  stack.reserve(count);
  for (size_t index = 0; index < count; ++index) stack.push_back(boxed(arguments[index]));
  static_cast<c10::OperatorHandle*>(found)->callBoxed(stack);
  for (c10::IValue& result : stack) *results++ = unboxed(std::move(result));
}

Handle from_blob(void* data, const Value& sizes, const Value& strides, int8_t type, const Value& device) {
  auto options = c10::dtype(static_cast<c10::ScalarType>(type));
  if (device.kind == Value::Device) options = options.device(real(device.device));
  if (strides.kind == Value::None) return owned(at::from_blob(data, list<int64_t>(sizes), options));
  return owned(at::from_blob(data, list<int64_t>(sizes), list<int64_t>(strides), options));
}

void free_list(const Value& tensors) { delete[] static_cast<const Handle*>(tensors.items); }

}  // namespace rlkernel
