// Python's side of the binding: converting objects, and choosing among a function's overloads.
#pragma once

#include <Python.h>

#include <string>
#include <vector>

#include "tensors.h"

// From libtorch_python. The headers that declare these include most of PyTorch, and would triple the build time.
extern PyObject* THPVariableClass;
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace torch {
void translate_exception_to_python(const std::exception_ptr& exception);
}

namespace rlkernel::python {
namespace {

struct PythonError {};  // Python's error indicator has the details

Object* checked(Object* object) { return object ? object : throw PythonError(); }

bool succeeded() {
  const bool failed = PyErr_Occurred();
  PyErr_Clear();
  return !failed;
}

template <class Body>
Object* translating(const Body& body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
  }
  return nullptr;
}

template <class T>
bool load_whole(Object* object, bool convert, T& out, T (*read)(Object*)) {
  const bool exact = PyIndex_Check(object);
  if (PyFloat_Check(object) || !(exact || (convert && PyNumber_Check(object)))) return false;
  Object* number = convert ? PyNumber_Long(object) : PyNumber_Index(object);
  if (number) out = read(number);
  drop(number);
  return succeeded();
}

struct Overload {
  Trampoline trampoline;
  void* callable;
  std::vector<Parameter> parameters;

  // Puts the arguments in order, with defaults for those that are missing.
  bool arrange(Object* const* given, size_t positional, Object* keywords, Object** out) const {
    size_t unused = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    for (size_t index = 0; index < parameters.size(); ++index) {
      const Parameter& parameter = parameters[index];
      out[index] = index < positional ? given[index] : parameter.fallback;
      for (Py_ssize_t key = 0; keywords && parameter.name && index >= positional && key < PyTuple_GET_SIZE(keywords); ++key) {
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, key), parameter.name) == 0) {
          out[index] = given[positional + key];
          --unused;
        }
      }
      if (!out[index]) return false;
    }
    return positional <= parameters.size() && !unused;
  }
};

struct Function {
  std::string name;
  PyMethodDef method;
  std::vector<Overload> overloads;
};

Object* refuse(const Function& function, Object* const* given, size_t positional, Object* keywords) {
  std::string text = function.name + "(): incompatible function arguments. It takes";
  for (const Overload& overload : function.overloads) {
    text += " (";
    for (const Parameter& parameter : overload.parameters) {
      if (text.back() != '(') text += ", ";
      if (parameter.name) text.append(parameter.name).append(": ");
      text += parameter.type;
    }
    text += "),";
  }
  text += " and was given (";
  for (size_t index = 0; index < positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0); ++index) {
    if (index) text += ", ";
    const char* key = index < positional ? nullptr : PyUnicode_AsUTF8(PyTuple_GET_ITEM(keywords, index - positional));
    if (key) text.append(key).append("=");
    text += Py_TYPE(given[index])->tp_name;
  }
  return PyErr_Format(PyExc_TypeError, "%s)", text.c_str());
}

Object* dispatch(Object* capsule, Object* const* given, Py_ssize_t positional, Object* keywords) {
  return translating([&] {
    const auto& function = *static_cast<Function*>(PyCapsule_GetPointer(capsule, nullptr));
    // As in pybind11, an overload that fits without conversions comes first.
    for (int convert = function.overloads.size() == 1; convert < 2; ++convert) {
      for (const Overload& overload : function.overloads) {
        c10::SmallVector<Object*, 32> arguments(overload.parameters.size());
        Object* result = nullptr;
        if (overload.arrange(given, positional, keywords, arguments.data()) &&
            overload.trampoline(overload.callable, arguments.data(), convert, &result)) {
          return result;
        }
      }
    }
    return refuse(function, given, positional, keywords);
  });
}

}  // namespace

bool load(Object* object, bool convert, int64_t& out) { return load_whole(object, convert, out, PyLong_AsLong); }
bool load(Object* object, bool convert, uint64_t& out) { return load_whole(object, convert, out, PyLong_AsUnsignedLong); }

bool load(Object* object, bool convert, double& out) {
  if (!convert && !PyFloat_Check(object)) return false;
  out = PyFloat_AsDouble(object);
  return succeeded();
}

bool load(Object* object, bool convert, bool& out) {
  const PyNumberMethods* number = Py_TYPE(object)->tp_as_number;
  if (!PyBool_Check(object) && !(convert && number && number->nb_bool)) return false;
  out = PyObject_IsTrue(object);
  return succeeded();
}

bool load_tensor(Object* object, Handle& out) {
  if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass))) return false;
  // The getter of the base class, which a subclass cannot replace, gives the TensorImpl's address.
  static Object* const getter = PyObject_GetAttrString(THPVariableClass, "_cdata");
  Object* address = checked(Py_TYPE(getter)->tp_descr_get(getter, object, nullptr));
  out = retain({PyLong_AsVoidPtr(address)});
  drop(address);
  return true;
}

bool load_text(Object* object, const char*& text, size_t& size) {
  Py_ssize_t length = 0;
  if (PyBytes_Check(object)) {
    text = PyBytes_AS_STRING(object), length = PyBytes_GET_SIZE(object);
  } else {
    text = PyUnicode_AsUTF8AndSize(object, &length);
  }
  size = length;
  return succeeded();
}

bool is_none(Object* object) { return object == Py_None; }
bool is_tuple_or_list(Object* object) { return PyTuple_Check(object) || PyList_Check(object); }
Object* item(Object* tuple, size_t index) { return PyTuple_GET_ITEM(tuple, index); }
void drop(Object* object) { Py_XDECREF(object); }

Scope* release_interpreter() {
  struct Released : Scope {
    ~Released() override { PyEval_RestoreThread(state); }
    PyThreadState* state = PyEval_SaveThread();
  };
  return new Released;
}

Object* items(Object* object, size_t& count) {
  if (!PySequence_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object)) return nullptr;
  Object* tuple = checked(PySequence_Tuple(object));
  count = PyTuple_GET_SIZE(tuple);
  return tuple;
}

Object* make(const Value& value) {
  switch (value.kind) {
    case Value::Bool:
      return PyBool_FromLong(value.integer);
    case Value::Int:
      return checked(PyLong_FromLong(value.integer));
    case Value::Double:
      return checked(PyFloat_FromDouble(value.real));
    case Value::Tensor:
      return checked(THPVariable_Wrap(real(value.tensor)));
    case Value::Text:
      return checked(PyUnicode_FromStringAndSize(static_cast<const char*>(value.items), value.size));
    default:
      Py_RETURN_NONE;
  }
}

Object* make_unsigned(uint64_t value) { return checked(PyLong_FromUnsignedLong(value)); }
Object* make_sequence(size_t count, bool tuple) { return checked(tuple ? PyTuple_New(count) : PyList_New(count)); }
void put(Object* sequence, size_t index, Object* item) { PySequence_Fast_ITEMS(sequence)[index] = item; }

// A module is never unloaded, so its functions and its definition are never freed.
void define(Object* module, const char* name, Trampoline trampoline, void* callable, const Parameter* first, size_t count) {
  Object* defined = PyDict_GetItemString(PyModule_GetDict(module), name);
  if (!defined || !PyCFunction_Check(defined)) {
    auto* function = new Function{name, {}, {}};
    const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(dispatch));
    function->method = {function->name.c_str(), entry, METH_FASTCALL | METH_KEYWORDS, nullptr};
    defined = checked(PyCFunction_New(&function->method, checked(PyCapsule_New(function, nullptr, nullptr))));
    if (PyModule_AddObjectRef(module, name, defined) < 0) throw PythonError();
  }
  auto* function = static_cast<Function*>(PyCapsule_GetPointer(PyCFunction_GET_SELF(defined), nullptr));
  function->overloads.push_back({trampoline, callable, {first, first + count}});
}

Object* create_module(const char* name, void (*fill)(Object* module)) {
  return translating([&] {
    auto* definition = new PyModuleDef{PyModuleDef_HEAD_INIT, name, nullptr, -1};
    Object* module = checked(PyModule_Create(definition));
    fill(module);
    return module;
  });
}

}  // namespace rlkernel::python
