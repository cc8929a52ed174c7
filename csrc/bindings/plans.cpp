// Shows plans to Python without running them, for explain() and for the planner's tests.
#include "bindings/module.h"
#include "bindings/python.h"
#include "core/switches.h"
#include "cpu/backend.h"
#include "cpu/spatial.h"
#include "cuda/cuda.h"
#include "metrics/metrics.h"
#include "ops/blocks.h"
#include "ops/checks.h"
#include "ops/convert.h"
#include "ops/reduction_terms.h"
#include "ops/trees.h"
#include "plan/reductions.h"
#include "plan/spatial.h"
#include "plan/spatial_shapes.h"

namespace cdist::bindings {
namespace {

using namespace py::literals;

py::tuple as_tuple(plan::Extent extent) { return py::make_tuple(extent.batches, extent.rows, extent.cols); }

py::dict as_dict(const plan::Launch& launch) {
  return py::dict("kernel"_a = plan::name_of(launch.kernel), "origin"_a = as_tuple(launch.origin),
                  "size"_a = as_tuple(launch.size), "first_split"_a = launch.first_split, "splits"_a = launch.splits,
                  "grid"_a = py::make_tuple(launch.grid_x, launch.grid_y, launch.grid_z),
                  "first_block"_a = launch.first_block, "end_block"_a = launch.end_block, "threads"_a = launch.threads,
                  "lanes"_a = launch.lanes, "overlaps"_a = launch.overlaps, "worst_ms"_a = launch.worst_ms);
}

// Lists only the first launches of each pass, since a plan can have billions.
py::dict as_dict(const plan::Plan& whole, size_t max_launches) {
  py::list passes;
  for (const plan::Pass& pass : whole.passes) {
    py::list launches;
    plan::for_each_launch(pass, whole.device, [&](const plan::Launch& launch) {
      launches.append(as_dict(launch));
      return launches.size() < max_launches;
    });
    passes.append(py::dict("kernel"_a = plan::name_of(pass.kernel()), "size"_a = as_tuple(pass.size),
                           "is_fallback"_a = pass.tile_flags && !pass.gemm(), "tile"_a = as_tuple(pass.tile),
                           "row_phases"_a = pass.row_phases, "k_size"_a = pass.k_size, "splits"_a = pass.splits,
                           "split_length"_a = pass.split_length, "shared_bytes"_a = pass.shared_bytes,
                           "workspace_bytes"_a = pass.workspace.bytes,
                           "launch_count"_a = plan::count_launches(pass, whole.device), "launches"_a = launches));
  }
  return py::dict("passes"_a = passes, "workspace_bytes"_a = whole.workspace_bytes);
}

py::dict as_dict(const cpu::Summary& summary) {
  return py::dict("kernel"_a = summary.kernel, "tasks"_a = summary.tasks,
                  "workspace_bytes"_a = summary.workspace_bytes);
}

// A call on tensors that are never read, so that any address will do, as long as only one tensor has it.
class Planner {
 public:
  Planner(const TensorView& x1, const TensorView& x2, double p, bool allow_mm, std::optional<plan::Device> device,
          size_t max_launches)
      : inputs_{x1, x2},
        operands_(converted(ops::Keeps::neither)),
        options_{ops::checked_metric(p, false), allow_mm, false},
        pairs_(ops::pair_sizes(x1, x2)),
        device_(device),
        max_launches_(max_launches) {}

  // The bytes of the copy that each input needs, or 0, and whether it keeps the input's type.
  std::array<std::pair<int64_t, bool>, 2> copies(bool is_search) const {
    const auto bytes = [](const TensorView& points, Dtype dtype) -> int64_t {
      const std::optional<TensorView> layout = ops::kernel_layout(points, dtype);
      if (!layout || layout->is_empty()) return 0;
      int64_t span = 1;
      for (size_t d = 0; d < layout->rank(); ++d) span += (layout->size(d) - 1) * layout->stride(d);
      return span * size_of(layout->dtype);
    };
    const std::array<Dtype, 2> types = ops::kernel_types(inputs_, is_search ? ops::Keeps::x2 : ops::Keeps::neither);
    return {{{bytes(inputs_.x1, types[0]), types[0] == inputs_.x1.dtype},
             {bytes(inputs_.x2, types[1]), types[1] == inputs_.x2.dtype}}};
  }

  py::dict forward(int threads) const {
    const TensorView distances = array(pairs_, inputs_.x1.dtype);
    const Problem problem = simplified(ops::describe(operands_, &distances, nullptr, options_));
    return device_ ? listed(plan::forward(problem, *device_, limits_))
                   : as_dict(cpu::summarize_forward(problem, limits_, threads));
  }

  // For both inputs, with a grad_output that is laid out as the output is.
  py::dict backward(int threads) const {
    const TensorView values = array(pairs_, inputs_.x1.dtype);
    const bool reads = gradient_reads_distances(ops::MetricInType{options_.metric, operands_.x1.dtype});
    const Problem problem = simplified(ops::describe(operands_, reads ? &values : nullptr, &values, options_));
    const Gradient of_x = ops::gradient_of(inputs_.x1), of_y = ops::gradient_of(inputs_.x2);
    return device_ ? listed(plan::backward(problem, of_x, of_y, *device_, limits_).value())
                   : as_dict(cpu::summarize_backward(problem, of_x, of_y, limits_, threads));
  }

  // Of x1 to its computing type.
  py::dict copy() const {
    return listed(plan::copy({{ops::describe_copy(array(inputs_.x1.sizes, operands_.x1.dtype), inputs_.x1)}, 1},
                             device_.value(), limits_));
  }

  py::dict search(int64_t k) const {
    const ops::Operands operands = converted(ops::Keeps::x2);
    const Search search{simplified(ops::describe(operands, nullptr, nullptr, options_)), k, false, nullptr, nullptr};
    return listed(plan::search(search, device_.value(), limits_));
  }

  // A search by cosine that normalises x2 as it reads it, or None if that takes a pass of its own.
  py::object normalizing_search(int64_t k) const {
    const ops::Options cosine{ops::checked_metric(2, true, int(Form::cosine)), true, false};
    Search search{ops::describe(converted(ops::Keeps::x2), nullptr, nullptr, cosine), k, false, nullptr, nullptr};
    search.problem.normalizes_y = true;
    if (!plan::fuses_normalizing(search, device_.value(), limits_)) return py::none();
    return listed(plan::search(search, *device_, limits_));
  }

  // Whether knn would use a tree.
  bool uses_tree(int64_t k) const {
    const std::optional<SearchShape> shape = ops::shape_as_clouds(operands_, options_.metric, k, false);
    return shape && ops::uses_tree(*shape, device_ ? plan::prefers_tree(*shape, *device_) : cpu::prefers_tree(*shape));
  }

  // The stages of a search by tree on a GPU. The last two are those of a radius search with k pairs in each row.
  py::dict tree_search(int64_t k) const {
    const SearchShape shape = ops::shape_as_clouds(operands_, options_.metric, k, false).value();
    const auto tree_of = [&](int64_t rows) {
      Tree tree{{shape.batches, shape.batches * rows, nullptr, rows}, shape.features, plan::kLeafBits, {}};
      tree.boxes = inputs_.x1.data;
      tree.rows = static_cast<uint32_t*>(inputs_.x1.data);
      return tree;
    };
    Traversal job{shape.metric, shape.real, tree_of(shape.rows), tree_of(shape.cols), false, Collect::lists, k, {},
                  {},           {}};
    job.pairs.rows = job.x.clouds.rows;
    job.pairs.capacity = job.pairs.rows * k;
    const plan::Device& device = device_.value();
    return py::dict("build"_a = listed(plan::build_tree({job.y, shape.real, {}}, device, limits_)),
                    "walk"_a = listed(plan::traverse(job, device, limits_)),
                    "offsets"_a = listed(plan::sum_counts(job.pairs, device, limits_)),
                    "pairs"_a = listed(plan::write_pairs(job, k, device, limits_)));
  }

  // The gradient of one side of knn, for the largest chunk that the planner allows.
  py::dict search_backward(int64_t k, int side) const {
    Sizes sizes = pairs_;
    sizes.back() = k;
    const TensorView values = array(sizes, operands_.x1.dtype);
    const ops::ListViews lists{values, values, values};
    EdgeVjp vjp = side == 0 ? ops::describe_edges(operands_, &lists, nullptr, options_.metric, inputs_.x1)
                            : ops::describe_edges(operands_.swapped(), nullptr, &lists, options_.metric, inputs_.x2);
    const EdgeCapacity capacity = plan::edge_capacity(vjp, device_.value(), limits_);
    vjp.sorts_outgoing = capacity.sorts_outgoing;
    const int64_t edges = min(vjp.sorted_edges(), capacity.edges);
    const EdgeChunk chunk{0,       edges > 0 ? min(capacity.edges / edges, vjp.matrices) : vjp.matrices,
                          0,       min(vjp.rows, kMaxChunkRows),
                          0,       min(vjp.features, capacity.features),
                          0,       edges,
                          nullptr, true,
                          true};
    return listed(plan::edge_backward(vjp, chunk, *device_, limits_));
  }

  // Every stage that a reduction with this many columns of v could take, for one chunk of all pairs.
  py::list reduction(int profile, int64_t values) const {
    const TensorView &x1 = operands_.x1, &x2 = operands_.x2, matrix = array(pairs_, x1.dtype);
    const MetricSpec metric = ops::checked_metric(2, Profile(profile) == Profile::exponential);
    const ops::ReductionTensors tensors{Profile(profile), metric, pairs_, array({1, 1}, x1.dtype), {x1, x2}, {}, {}};
    const plan::Device& device = device_.value();
    py::list plans;
    for (const TensorView* distances : {&matrix, static_cast<const TensorView*>(nullptr)}) {
      const PairTerms terms = ops::describe_terms(tensors, ops::whole(pairs_), {0, x1.size(0)}, {0, values}, distances);
      plans.append(listed(plan::map_pairs({terms, x1.data}, device, limits_)));
      for (const Summand summand : {Summand::value, Summand::logsumexp, Summand::gradient}) {
        RowSums job{terms, summand, 0, x1.data};
        const bool needs_gemm = distances ? summand == Summand::gradient : terms.features > kMaxFusedFeatures;
        if (needs_gemm && !plan::fuses_wide_rows(job, device, limits_)) {
          if (!distances) continue;
          job.terms.per_feature = true;
        }
        job.split_length = plan::split_length(job, device, limits_);
        plans.append(listed(plan::sum_rows(job, device, limits_)));
        Accumulation sums{};
        sums.real = terms.real;
        sums.is_logsumexp = summand == Summand::logsumexp;
        sums.entries = terms.batches * terms.rows;
        sums.terms = min(job.splits(), limits_.workspace_bytes / kWorkspaceAlignment);
        sums.kept_rank = sums.summed_rank = 2;
        plans.append(listed(plan::accumulate(sums, device, limits_)));
      }
    }
    return plans;
  }

 private:
  ops::Operands converted(ops::Keeps keeps) const {
    const auto side = [](const TensorView& points, Dtype dtype) {
      TensorView view = ops::kernel_layout(points, dtype).value_or(points);
      view.data = points.data;
      return view;
    };
    const std::array<Dtype, 2> types = ops::kernel_types(inputs_, keeps);
    return {side(inputs_.x1, types[0]), side(inputs_.x2, types[1])};
  }
  TensorView array(const Sizes& sizes, Dtype dtype) const {
    return {inputs_.x1.data, dtype, sizes, contiguous_strides(sizes)};
  }
  py::dict listed(const plan::Plan& plan) const { return as_dict(plan, max_launches_); }

  const ops::Operands inputs_, operands_;
  const ops::Options options_;
  const Sizes pairs_;
  const std::optional<plan::Device> device_;  // none for the CPU
  const size_t max_launches_;
  const Limits limits_ = limits_in_force();
};

TensorView layout(uintptr_t address, Dtype dtype, const Sizes& sizes, const Sizes& strides) {
  ops::require<std::invalid_argument>(sizes.size() == strides.size(), "a layout needs one stride for each size");
  return {reinterpret_cast<void*>(address), dtype, sizes, strides};
}

}  // namespace

void bind_plans(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64);
  py::class_<TensorView>(module, "Layout").def(py::init(&layout), "address"_a, "dtype"_a, "sizes"_a, "strides"_a);
  py::class_<plan::Device>(module, "Device")
      .def(py::init<int, int, int, int, int, int, double, double>(), "capability"_a, "compiled_capability"_a,
           "num_sms"_a, "threads_per_sm"_a, "shared_bytes_per_sm"_a, "float64_slowdown"_a, "clock_ghz"_a,
           "bytes_per_ns"_a)
      .def_readonly("capability", &plan::Device::capability)
      .def_readonly("compiled_capability", &plan::Device::compiled_capability)
      .def_readonly("shared_bytes_per_sm", &plan::Device::shared_bytes_per_sm)
      .def_readonly("float64_slowdown", &plan::Device::float64_slowdown)
      .def_readonly("clock_ghz", &plan::Device::clock_ghz);
  py::class_<Planner>(module, "Planner")
      .def(py::init<TensorView, TensorView, double, bool, std::optional<plan::Device>, size_t>())
      .def("copies", &Planner::copies)
      .def("forward", &Planner::forward)
      .def("backward", &Planner::backward)
      .def("copy", &Planner::copy)
      .def("reduction", &Planner::reduction)
      .def("search", &Planner::search)
      .def("normalizing_search", &Planner::normalizing_search)
      .def("uses_tree", &Planner::uses_tree)
      .def("tree_search", &Planner::tree_search)
      .def("search_backward", &Planner::search_backward);
  module.def("device_properties", &cuda::device_properties, "index"_a);
  module.def("pretend_card", [](int capability, int threads_per_sm, int shared_bytes_per_sm, int float64_slowdown) {
    pretended_card = {capability, threads_per_sm, shared_bytes_per_sm, float64_slowdown};
  });
  module.def(
      "switch_planner",
      [](bool prefers_gemm, bool unguarded, int num_sms, std::optional<bool> pivots, std::optional<bool> tree,
         bool merges_runs) { switches = {prefers_gemm, unguarded, num_sms, pivots, tree, merges_runs}; },
      "prefers_gemm"_a = false, "unguarded"_a = false, "num_sms"_a = 0, "pivots"_a = py::none(), "tree"_a = py::none(),
      "merges_runs"_a = false);
}

}  // namespace cdist::bindings
