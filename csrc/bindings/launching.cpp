#include "bindings/bindings.h"
#include "core/plan.h"

namespace cancho::bindings {
namespace {

using Buffers = std::vector<std::shared_ptr<Buffer>>;
using Intervals = nb::ndarray<int64_t, nb::shape<-1, -1, 2>, nb::c_contig, nb::device::cpu>;

void trace(Plan& plan, const std::vector<int32_t>& parameters, const Intervals& intervals) {
    const nb::gil_scoped_release unlocked;
    plan.run(parameters, {reinterpret_cast<Interval*>(intervals.data()), intervals.size() / 2});
}

template <Region::Kind kind>
void begin_flagged(Plan& plan, std::shared_ptr<Buffer> flag) {
    plan.begin({kind, std::move(flag), std::nullopt});
}

}  // namespace

void bind_launching(nb::module_& module) {
    nb::class_<Formula>(module, "Formula")
        .def(nb::init<const std::vector<Formula::Token>&>())
        .def("__str__", &Formula::text);
    nb::class_<Argument>(module, "Argument")
        .def(nb::init<std::string, Formula, bool>())
        .def_ro("name", &Argument::name)
        .def_ro("bytes", &Argument::bytes)
        .def_ro("is_written", &Argument::is_written);
    nb::class_<Precondition>(module, "Precondition")
        .def(nb::init<std::string, Formula>())
        .def_ro("text", &Precondition::text)
        .def_ro("slack", &Precondition::slack);
    nb::class_<TensorMapSpec>(module, "TensorMapSpec")
        .def(nb::init<size_t, std::vector<Formula>, std::vector<uint32_t>>());
    nb::class_<Signature>(module, "Signature")
        .def_rw("tensor_maps", &Signature::tensor_maps)
        .def_rw("is_dependent", &Signature::is_dependent)
        .def_ro("arguments", &Signature::arguments)
        .def_ro("preconditions", &Signature::preconditions)
        .def_ro("grid", &Signature::grid)
        .def("__init__", [](Signature* self, std::string entry, std::vector<Argument> arguments,
                            size_t dyn_count, std::vector<Precondition> preconditions, Formula x,
                            Formula y, size_t threads, size_t shared_bytes, size_t scratch_bytes) {
            new (self) Signature{std::move(entry),
                                 std::move(arguments),
                                 dyn_count,
                                 std::move(preconditions),
                                 {std::move(x), std::move(y)},
                                 threads,
                                 shared_bytes,
                                 scratch_bytes};
        });
    nb::class_<Pipeline>(module, "Pipeline");

    nb::class_<Progress>(module, "Progress").def(nb::init<>());
    nb::class_<Plan>(module, "Plan")
        .def(nb::init<std::shared_ptr<Device>, size_t>())
        .def("add", &Plan::add_open, nb::arg("pipeline"), nb::arg("buffers"), nb::arg("words"),
             nb::arg("guard") = nb::none())
        .def("begin_if", &begin_flagged<Region::Kind::kIf>)
        .def("begin_while", &begin_flagged<Region::Kind::kWhile>)
        .def("begin_repeat",
             [](Plan& plan, Formula count) {
                 plan.begin({Region::Kind::kRepeat, nullptr, std::move(count)});
             })
        .def("end", &Plan::end)
        .def(
            "advance",
            [](Plan& plan, Progress& progress, double seconds,
               const std::vector<int32_t>& parameters, const Buffers& buffers) {
                return plan.advance(progress, seconds, parameters, buffers);
            },
            WithoutGil())
        .def("trace", &trace, nb::arg(), nb::arg().noconvert())
        .def("__len__", &Plan::size)
        .def(
            "run",
            [](Plan& plan, const std::vector<int32_t>& parameters, const Buffers& buffers) {
                plan.run(parameters, {}, buffers);
            },
            nb::arg("parameters"), nb::arg("buffers") = nb::tuple(), WithoutGil());
}

}  // namespace cancho::bindings
