// All that an extension and the runtime library share: plain structs, and functions that the runtime defines.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;
struct cudaDeviceProp;
struct cublasContext;
struct cublasLtContext;
struct _object;

namespace rlkernel {

// Has the layout of an at::Tensor, except that an undefined tensor is null.
struct Handle {
  void* impl;
};

struct Place {
  int8_t type, index;
};

// An argument or result of an operator. An argument borrows what it points to, and a result owns it.
struct Value {
  enum Kind { None, Bool, Int, Double, Tensor, Device, Text, Ints, Doubles, Tensors } kind;
  union {
    int64_t integer;
    double real;
    Handle tensor;
    Place device;
    const void* items;
  };
  size_t size;
};

struct Operator {
  const char* name;
  const char* overload;
  void* found;  // on the first call
};

// Calls through the ATen dispatcher.
void call(Operator& op, const Value* arguments, size_t count, Value* results);
void free_list(const Value& tensors);

Handle retain(const Handle& tensor);
void release(Handle& tensor);
int64_t dim(const Handle& tensor);
int64_t numel(const Handle& tensor);
int64_t size(const Handle& tensor, int64_t dim);
int64_t stride(const Handle& tensor, int64_t dim);
int64_t storage_offset(const Handle& tensor);
const int64_t* sizes(const Handle& tensor);
const int64_t* strides(const Handle& tensor);
int8_t scalar_type(const Handle& tensor);
int8_t layout(const Handle& tensor);
int8_t suggest_memory_format(const Handle& tensor, bool exact);
Place device(const Handle& tensor);
bool is_on(const Handle& tensor, int8_t device_type);
bool is_contiguous(const Handle& tensor, int8_t format);
bool is_dense(const Handle& tensor);
int64_t version(const Handle& tensor);
bool requires_grad(const Handle& tensor);
void set_requires_grad(const Handle& tensor, bool wanted);
Handle contiguous(const Handle& tensor, int8_t format);
constexpr int8_t kAnyType = -1;
void* data(const Handle& tensor, int8_t type, bool writable);
Handle from_blob(void* data, const Value& sizes, const Value& strides, int8_t type, const Value& device);
// Converts as c10::Scalar does, refusing an overflow.
void convert(const Value& scalar, int8_t type, void* out);

int8_t default_type();
size_t element_size(int8_t type);
bool is_floating(int8_t type);
const char* type_name(int8_t type);
void type_meta_name(int8_t type, char* out, size_t room);
Place parse_device(const char* text);
void device_name(Place device, char* out, size_t room);

enum class Failure { Runtime, Value, Type, Index, NotImplemented };
[[noreturn]] void fail(Failure kind, const char* message);
void warn(const char* message);

// One of PyTorch's guards, alive until `leave`.
struct Scope;
Scope* enter_grad_mode(bool enabled);
Scope* enter_inference_mode(bool enabled);
Scope* enter_device(Place device);
void leave(Scope* scope);

int thread_count();
int thread_number();
void set_thread_count(int count);
void set_thread_number(int number);
bool in_parallel_region();
void start_threads();

struct Stream {
  CUstream_st* raw;
  int64_t id;
  int8_t device;
};
Stream current_stream(int8_t device);
Stream default_stream(int8_t device);
Stream pooled_stream(bool high_priority, int8_t device);
void set_current_stream(const Stream& stream);
Scope* enter_cuda_device(Place device);
Scope* enter_stream(const Stream& stream);
int8_t current_device();
int8_t device_count();
void set_device(int8_t device);
cudaDeviceProp* device_properties(int8_t device);
cublasContext* cublas_handle();
cublasLtContext* cublas_lt_handle();
void check_cuda(int32_t error, const char* file, const char* function, uint32_t line);

namespace python {

using Object = ::_object;

// Each `load` follows pybind11: it returns false for an object of the wrong kind, and is lenient if `convert`.
bool load(Object* object, bool convert, int64_t& out);
bool load(Object* object, bool convert, uint64_t& out);
bool load(Object* object, bool convert, double& out);
bool load(Object* object, bool convert, bool& out);
bool load_tensor(Object* object, Handle& out);
bool load_text(Object* object, const char*& text, size_t& size);
bool is_none(Object* object);
bool is_tuple_or_list(Object* object);
// A new reference to a tuple of the items, or null if the object is no sequence.
Object* items(Object* object, size_t& count);
Object* item(Object* tuple, size_t index);
void drop(Object* object);
Scope* release_interpreter();

// These give new references, and `put` takes one over.
Object* make(const Value& value);
Object* make_unsigned(uint64_t value);
Object* make_sequence(size_t count, bool tuple);
void put(Object* sequence, size_t index, Object* item);

struct Parameter {
  const char* type;
  const char* name;  // null if it can only be given by position
  Object* fallback;
};

// Makes the call, or returns false if an argument does not fit.
using Trampoline = bool (*)(void* callable, Object* const* arguments, bool convert, Object** result);
void define(Object* module, const char* name, Trampoline, void* callable, const Parameter*, size_t count);
Object* create_module(const char* name, void (*fill)(Object* module));

}  // namespace python
}  // namespace rlkernel
