// The `Host` over `cancho_gpu.ascend.host`. This file is both a library that libascendcl loads and
// an extension module, which shares the classes of `_native`.

#include <nanobind/stl/pair.h>

#include "ascend/host.h"
#include "ascend/status.h"
#include "bindings/bindings.h"

namespace cancho::ascend {
namespace {

namespace nb = nanobind;

class PythonHost : public Host {
  public:
    int32_t device_count() override { return ask<int32_t>("device_count"); }

    OpenDevice open(int32_t id) override {
        auto [name, device] =
            ask<std::pair<std::string, std::shared_ptr<Device>>>("open_by_id", id);
        return {std::move(name), std::move(device)};
    }

    uint64_t run_time_parameters(const std::string& name) override {
        return ask<uint64_t>("run_time_parameters", name);
    }

    Recipe compile(const std::string& device, const std::string& signature) override {
        return ask<Recipe>("compile_call", device, signature);
    }

    uint32_t ranks_in_table(const std::string& path) override {
        return ask<uint32_t>("ranks_in_table", path);
    }

  private:
    template <typename Result, typename... Arguments>
    static Result ask(const char* function, const Arguments&... arguments) {
        const nb::gil_scoped_acquire locked;
        const nb::object host = nb::module_::import_("cancho_gpu.ascend.host");
        try {
            return nb::cast<Result>(host.attr(function)(arguments...));
        } catch (const nb::python_error& error) {
            const auto [cause, message] =
                nb::cast<std::pair<int, std::string>>(host.attr("described")(error.value()));
            throw Failure(static_cast<Cause>(cause), message);
        }
    }
};

void require_success(const PyStatus& status) {
    if (!PyStatus_Exception(status)) return;
    throw Failure(Cause::kRuntime,
                  std::string("Python did not start: ") + (status.err_msg ? status.err_msg : ""));
}

// Starts Python without touching the program's locale, signals or standard streams. It never ends.
void start_python(const char* executable) {
    PyPreConfig early;
    PyPreConfig_InitPythonConfig(&early);
    early.configure_locale = 0;
    early.utf8_mode = 1;
    require_success(Py_PreInitialize(&early));

    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    const std::unique_ptr<PyConfig, void (*)(PyConfig*)> clear(&config, PyConfig_Clear);
    config.install_signal_handlers = 0;
    config.configure_c_stdio = 0;
    require_success(PyConfig_SetBytesString(&config, &config.program_name, executable));
    require_success(Py_InitializeFromConfig(&config));
    PyEval_SaveThread();
}

// Imports the Python half, and so this module. Until then nanobind cannot be used.
void import_host() {
    const PyGILState_STATE state = PyGILState_Ensure();
    std::string problem;
    if (!PyImport_ImportModule("cancho_gpu.ascend.host")) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyObject* text = PyObject_Str(value);
        const char* letters = text ? PyUnicode_AsUTF8(text) : nullptr;
        problem = letters ? letters : "an error";
        for (PyObject* object : {type, value, traceback, text}) Py_XDECREF(object);
        PyErr_Clear();
    }
    PyGILState_Release(state);
    if (!problem.empty()) {
        throw Failure(Cause::kRuntime, "Python cannot import cancho_gpu: " + problem);
    }
}

}  // namespace

extern "C" ACL_FUNC_VISIBILITY Host* cancho_ascend_start_host(const char* executable) {
    if (executable) start_python(executable);
    import_host();
    return new PythonHost;
}

NB_MODULE(_embedding, module) {
    using Slots = std::vector<size_t>;
    nb::class_<Recipe>(module, "Recipe")
        .def(nb::init<>())
        .def("add_scratch", [](Recipe& self, size_t bytes) { self.scratch_bytes.push_back(bytes); })
        .def("set_number",
             [](Recipe& self, size_t slot, size_t number, int type) {
                 self.steps.emplace_back(Recipe::SetNumber{slot, number, aclDataType(type)});
             })
        .def("set_integers",
             [](Recipe& self, size_t slot, size_t first) {
                 self.steps.emplace_back(Recipe::SetIntegers{slot, first});
             })
        .def("copy",
             [](Recipe& self, size_t source, size_t offset, size_t target) {
                 self.steps.emplace_back(Recipe::Copy{source, offset, target});
             })
        .def("run",
             [](Recipe& self, std::shared_ptr<Plan> plan, std::vector<int32_t> parameters,
                Slots inputs, Slots outputs, Slots places) {
                 self.steps.emplace_back(Recipe::Run{plan, parameters, inputs, outputs, places});
             })
        .def("check",
             [](Recipe& self, size_t slot, std::vector<std::string> messages) {
                 self.steps.emplace_back(Recipe::Check{slot, messages});
             })
        .def("exchange", [](Recipe& self, int kind, size_t send, size_t receive, int type) {
            self.steps.emplace_back(
                Recipe::Exchange{CollectiveKind(kind), send, receive, aclDataType(type)});
        });
}

}  // namespace cancho::ascend
