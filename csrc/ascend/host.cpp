// Finds and loads Python. The library does not link to it, so that its absence is a status code.

#include "ascend/host.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "ascend/status.h"

namespace cancho::ascend {
namespace {

namespace fs = std::filesystem;

// The installed folder `cancho_gpu/ascend`.
fs::path home() {
    Dl_info info{};
    dladdr(reinterpret_cast<void*>(&start_host), &info);
    return fs::absolute(info.dli_fname).lexically_normal().parent_path().parent_path();
}

// CANCHO_GPU_PYTHON; or the Python of PREFIX/lib/python3.x/site-packages/cancho_gpu/ascend; or, if
// the package is elsewhere, that version on the PATH.
std::string python_executable() {
    if (const char* chosen = std::getenv("CANCHO_GPU_PYTHON"); chosen && *chosen) return chosen;
    const fs::path beside = (home() / "../../../../../bin" / PYTHON_NAME).lexically_normal();
    return fs::exists(beside) ? beside.string() : PYTHON_NAME;
}

std::string shell_quoted(const std::string& word) {
    std::string quoted = "'";
    for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
    return quoted + "'";
}

[[noreturn]] void refuse(const std::string& problem) {
    throw Failure(Cause::kRuntime, problem + "; set CANCHO_GPU_PYTHON to a " PYTHON_NAME
                                             " that has cancho-gpu and a shared libpython");
}

// Asks a Python for the path of its shared library.
std::string python_library(const std::string& executable) {
    constexpr const char* kScript =
        "import sysconfig as s; v = s.get_config_var;"
        "print('python' + v('VERSION'), v('PYTHONFRAMEWORKPREFIX') or v('LIBDIR'),"
        " v('INSTSONAME'), sep='/', end='')";
    const std::string command =
        shell_quoted(executable) + " -I -S -c " + shell_quoted(kScript) + " 2>/dev/null";
    std::string answer(4096, '\0');
    FILE* pipe = popen(command.c_str(), "r");
    answer.resize(pipe ? std::fread(answer.data(), 1, answer.size(), pipe) : 0);
    if (pipe) pclose(pipe);
    if (answer.empty()) refuse("Python cannot be run as `" + executable + "`");
    if (!answer.starts_with(PYTHON_NAME "/")) refuse("`" + executable + "` is another version");
    return answer.substr(sizeof(PYTHON_NAME));
}

void* load(const std::string& path, int scope) {
    void* library = dlopen(path.c_str(), RTLD_NOW | scope);
    if (!library) refuse(dlerror());
    return library;
}

}  // namespace

Host& start_host() {
    const auto is_initialized =
        reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
    const bool is_running = is_initialized && is_initialized();
    const std::string executable = python_executable();
    // Extension modules find Python's symbols in the global scope.
    if (!is_initialized) load(python_library(executable), RTLD_GLOBAL);
    void* start = dlsym(load(home() / EMBEDDING_FILE, RTLD_LOCAL), "cancho_ascend_start_host");
    if (!start) refuse(dlerror());
    return *reinterpret_cast<StartHost*>(start)(is_running ? nullptr : executable.c_str());
}

}  // namespace cancho::ascend
