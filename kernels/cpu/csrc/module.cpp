// The Python module; _native.pyi describes it. Addresses are trusted: ops.py and exchange.py check them.
#include <Python.h>

#include <cstring>
#include <exception>
#include <vector>

#include "exchange.h"
#include "kernel.h"

namespace phalanx {
namespace {

struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state); }  // At exit, Python unwinds daemon threads from here.
};

template <class T>
constexpr const char* kCapsule = std::is_same_v<T, Pool> ? "Pool" : "Exchange";

template <class T>
T* unwrap(PyObject* capsule) {
  return static_cast<T*>(PyCapsule_GetPointer(capsule, kCapsule<T>));
}

template <class T, class... Arguments>
PyObject* create(Arguments... arguments) {
  try {
    return PyCapsule_New(new T(arguments...), kCapsule<T>, [](PyObject* capsule) {
      T* object = unwrap<T>(capsule);
      WithoutGil released;
      delete object;
    });
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_OSError, "%s: %s", kCapsule<T>, error.what());
  }
}

const std::vector<const InstructionSet*>& sets() {
  static const std::vector<const InstructionSet*> supported = supported_sets();
  return supported;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(sets().size());
  for (size_t i = 0; names && i < sets().size(); ++i) PyList_SetItem(names, i, PyUnicode_FromString(sets()[i]->name));
  return names;
}

PyObject* new_pool(PyObject*, PyObject* args) {
  int threads;
  return PyArg_ParseTuple(args, "i", &threads) ? create<Pool>(threads) : nullptr;
}

PyObject* encode(PyObject*, PyObject* args) {
  const char *instruction_set, *dtype, *name;
  PyObject* values;
  if (!PyArg_ParseTuple(args, "sssO!", &instruction_set, &dtype, &name, &PyList_Type, &values)) return nullptr;
  const Kernel* kernel = nullptr;
  for (const InstructionSet* set : sets()) {
    if (std::strcmp(set->name, instruction_set) == 0) kernel = set->find(dtype, name);
  }
  if (!kernel) kernel = find_collective(name);
  if (!kernel || kernel->arity != PyList_Size(values)) {
    return PyErr_Format(PyExc_TypeError, "No %s kernel %s takes %zd arguments.", dtype, name, PyList_Size(values));
  }
  std::vector<Word> call(1 + kernel->arity);
  call[0].kernel = kernel;
  for (int i = 0; i < kernel->arity; ++i) {
    PyObject* value = PyList_GetItem(values, i);
    Word& word = call[1 + i];
    if (kernel->is_real[i]) word.real = PyFloat_AsDouble(value);
    else if (PyCapsule_CheckExact(value)) word.integer = reinterpret_cast<intptr_t>(unwrap<Exchange>(value));
    else word.integer = PyLong_AsLongLong(value);
    if (PyErr_Occurred()) return nullptr;
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(call.data()), call.size() * sizeof(Word));
}

PyObject* run(PyObject*, PyObject* args) {
  PyObject *capsule, *calls;
  if (!PyArg_ParseTuple(args, "OS", &capsule, &calls)) return nullptr;
  Pool* pool = unwrap<Pool>(capsule);
  if (!pool) return nullptr;
  const Word* call = reinterpret_cast<const Word*>(PyBytes_AsString(calls));
  const Word* const end = call + PyBytes_Size(calls) / sizeof(Word);
  try {
    WithoutGil released;
    for (; call < end; call += 1 + call->kernel->arity) call->kernel->call(*pool, call + 1);
  } catch (const Aborted&) {
    Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

PyObject* exchange_bytes(PyObject*, PyObject* args) {
  int size;
  return PyArg_ParseTuple(args, "i", &size) ? PyLong_FromLongLong(Exchange::buffer_bytes(size)) : nullptr;
}

PyObject* new_exchange(PyObject*, PyObject* args) {
  int fd, rank, size;
  return PyArg_ParseTuple(args, "iii", &fd, &rank, &size) ? create<Exchange>(fd, rank, size) : nullptr;
}

PyObject* abort_exchange(PyObject*, PyObject* capsule) {
  Exchange* exchange = unwrap<Exchange>(capsule);
  if (!exchange) return nullptr;
  exchange->abort();
  Py_RETURN_NONE;
}

PyObject* entered(PyObject*, PyObject* capsule) {
  Exchange* exchange = unwrap<Exchange>(capsule);
  return exchange ? PyLong_FromUnsignedLongLong(exchange->entered()) : nullptr;
}

PyObject* waited_s(PyObject*, PyObject* capsule) {
  Exchange* exchange = unwrap<Exchange>(capsule);
  return exchange ? PyFloat_FromDouble(exchange->waited_s()) : nullptr;
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"new_pool", new_pool, METH_VARARGS, nullptr},
    {"encode", encode, METH_VARARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {"exchange_bytes", exchange_bytes, METH_VARARGS, nullptr},
    {"new_exchange", new_exchange, METH_VARARGS, nullptr},
    {"abort_exchange", abort_exchange, METH_O, nullptr},
    {"entered", entered, METH_O, nullptr},
    {"waited_s", waited_s, METH_O, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace phalanx

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&phalanx::definition); }
