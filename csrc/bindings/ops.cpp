// The CPU and CUDA kernels of the torch ops. This is the only file that includes torch, and it uses only the stable
// ABI.
//
// It turns tensors into views, and gives an operation torch's allocator, threads and stream.
#include "ops/ops.h"

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "bindings/python.h"
#include "core/system.h"
#include "cpu/backend.h"
#include "ops/checks.h"
#include "ops/cuda_backend.h"
#include "ops/reductions.h"

namespace cdist::bindings {
namespace {

using ops::require;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

struct DtypeRow {
  ScalarType type;
  Dtype dtype;
  const char* name;
  int bytes;
  int32_t (*code)();
};

// The first rows are in the order of Dtype. The others are here for their names.
constexpr DtypeRow kDtypes[] = {
    {ScalarType::Half, Dtype::float16, "torch.float16", 2, aoti_torch_dtype_float16},
    {ScalarType::BFloat16, Dtype::bfloat16, "torch.bfloat16", 2, aoti_torch_dtype_bfloat16},
    {ScalarType::Float, Dtype::float32, "torch.float32", 4, aoti_torch_dtype_float32},
    {ScalarType::Double, Dtype::float64, "torch.float64", 8, aoti_torch_dtype_float64},
    {ScalarType::Int, Dtype::int32, "torch.int32", 4, aoti_torch_dtype_int32},
    {ScalarType::Long, Dtype::int64, "torch.int64", 8, aoti_torch_dtype_int64},
    {ScalarType::Byte, Dtype::uint8, "torch.uint8", 1, aoti_torch_dtype_uint8},
    {ScalarType::Char, Dtype::other, "torch.int8", 1, nullptr},
    {ScalarType::Short, Dtype::other, "torch.int16", 2, nullptr},
    {ScalarType::Bool, Dtype::other, "torch.bool", 1, nullptr},
    {ScalarType::ComplexFloat, Dtype::other, "torch.complex64", 8, nullptr},
    {ScalarType::ComplexDouble, Dtype::other, "torch.complex128", 16, nullptr},
};

DtypeRow row_of(ScalarType type) {
  for (const DtypeRow& row : kDtypes) {
    if (row.type == type) return row;
  }
  return {type, Dtype::other, toString(type), 1, nullptr};
}

std::string device_name(const Tensor& tensor) {
  return tensor.is_cuda()  ? "cuda:" + std::to_string(tensor.get_device_index())
         : tensor.is_cpu() ? "cpu"
                           : "another device";
}

// Looked up at run time, so that one binary loads beside CPU-only builds of torch too.
void* current_stream(int32_t device) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream =
      reinterpret_cast<GetStream>(find_loaded_function("torch_cuda", "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  require(get_stream && get_stream(device, &stream) == AOTI_TORCH_SUCCESS, "torch gave no CUDA stream for device ",
          device);
  return stream;
}

cpu::Threads torch_threads() {
  return {static_cast<int>(torch::stable::get_num_threads()),
          [](int64_t tasks, void (*body)(int64_t, int64_t, void*), void* context) {
            torch::stable::parallel_for(0, tasks, 1, [=](int64_t begin, int64_t end) { body(begin, end, context); });
          },
          check_signals};
}

// One call of an op, on the device of its first input.
class Call final : public Allocator {
 public:
  explicit Call(const Tensor& x1) : x1_(x1), is_cuda_(x1.is_cuda()), index_(is_cuda_ ? x1.get_device_index() : -1) {}

  TensorView view(const Tensor& tensor, const char* name) const {
    if (is_cuda_ ? !tensor.is_cuda() || tensor.get_device_index() != index_ : !tensor.is_cpu()) {
      throw std::runtime_error(ops::joined("x1 and ", name, " must be on the same device, but are on ",
                                           device_name(x1_), " and ", device_name(tensor)));
    }
    const DtypeRow row = row_of(tensor.scalar_type());
    TensorView view{const_cast<void*>(tensor.const_data_ptr()), row.dtype, tensor.sizes().vec(), tensor.strides().vec(),
                    row.name};
    // A tensor whose storage was freed gives its offset for an address.
    const bool has_storage = view.data && reinterpret_cast<intptr_t>(view.data) != tensor.storage_offset() * row.bytes;
    require(has_storage || view.is_empty(), name, " has no storage");
    return view;
  }

  // Converts to a pointer, which is null without a tensor.
  struct MaybeView {
    std::optional<TensorView> view;
    operator const TensorView*() const { return view ? &*view : nullptr; }
  };
  MaybeView view(const MaybeTensor& tensor, const char* name) const {
    return {tensor ? std::optional(view(*tensor, name)) : std::nullopt};
  }

  Array allocate(Sizes sizes, Dtype dtype) override {
    const DtypeRow& row = kDtypes[int(dtype)];
    Array array{{nullptr, dtype, std::move(sizes), {}, row.name}};
    array.strides = contiguous_strides(array.sizes);
    int64_t bytes = array.is_empty() ? 0 : row.bytes;
    for (const int64_t size : array.sizes)
      require(multiply_checked(bytes, size), "the size of a tensor of shape ", array.sizes, " would overflow");

    AtenTensorHandle handle = nullptr;
    if (!(allocation_hook().empty() ? allocate_empty(array, handle) : allocate_by_hook(array, handle))) {
      throw_out_of_memory(ops::joined("out of memory on ", device_name(x1_), " for a tensor of shape ", array.sizes,
                                      " and type ", row.name, ", which takes ", bytes, " bytes"));
    }
    array.owner = {handle, [](void* owned) { aoti_torch_delete_tensor_object(static_cast<AtenTensorHandle>(owned)); }};
    TORCH_ERROR_CODE_CHECK(torch_get_mutable_data_ptr(handle, &array.data));
    return array;
  }

  // Calls operation(context).
  template <class Operation>
  auto run(Operation operation) try {
    if (!is_cuda_) {
      cpu::CpuBackend backend(*this, torch_threads());
      return operation(ops::Context{*this, backend, limits_in_force()});
    }
    const torch::stable::accelerator::DeviceGuard guard(index_);
    ops::CudaBackend backend(*this, index_, current_stream(index_));
    return operation(ops::Context{*this, backend, limits_in_force()});
  } catch (const std::invalid_argument& error) {
    throw_value_error(error.what());
  } catch (const cuda::OutOfMemory& error) {
    throw_out_of_memory(error.what());
  }

 private:
  bool allocate_empty(const Array& array, AtenTensorHandle& handle) const {
    const int32_t device_type = is_cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
    return aoti_torch_empty_strided(array.rank(), array.sizes.data(), array.strides.data(),
                                    kDtypes[int(array.dtype)].code(), device_type, index_,
                                    &handle) == AOTI_TORCH_SUCCESS;
  }

  bool allocate_by_hook(const Array& array, AtenTensorHandle& handle) const {
    using torch::stable::detail::from;
    StableIValue stack[] = {from(x1_), from(array.sizes), from(kDtypes[int(array.dtype)].type)};
    if (torch_call_dispatcher(allocation_hook().c_str(), "", stack, TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS)
      return false;
    handle = torch::stable::detail::to<AtenTensorHandle>(stack[0]);
    return true;
  }

  const Tensor& x1_;
  const bool is_cuda_;
  const int32_t index_;
};

Tensor tensor_of(Array&& array) { return Tensor(static_cast<AtenTensorHandle>(array.owner.release())); }

std::tuple<Tensor, Tensor> tensors_of(ops::Gradients&& gradients) {
  return {tensor_of(std::move(gradients[0])), tensor_of(std::move(gradients[1]))};
}

std::tuple<Tensor, Tensor> tensors_of(ops::Neighbours&& found) {
  return {tensor_of(std::move(found.distances)), tensor_of(std::move(found.indices))};
}

template <bool kWidens>
Tensor cdist(const Tensor& x1, const Tensor& x2, double p, bool allow_mm, bool squared) {
  Call call(x1);
  return tensor_of(call.run([&](const ops::Context& context) {
    return ops::cdist(context, call.view(x1, "x1"), call.view(x2, "x2"), p, allow_mm, squared, kWidens);
  }));
}

Tensor pdist(const Tensor& x, double p) {
  Call call(x);
  return tensor_of(
      call.run([&](const ops::Context& context) { return ops::pdist(context, call.view(x, "the input"), p); }));
}

Tensor pairwise(const Tensor& x1, const MaybeTensor& x2, double p, bool allow_mm, bool squared, int64_t form,
                ScalarType type, const MaybeTensor& prepared2) {
  Call call(x1);
  return tensor_of(call.run([&](const ops::Context& context) {
    return ops::pairwise(context, call.view(x1, "x1"), call.view(x2, "x2"), p, allow_mm, squared, form,
                         row_of(type).dtype, call.view(prepared2, "the prepared rows"));
  }));
}

Tensor prepare_distances(const Tensor& x2, double p) {
  Call call(x2);
  return tensor_of(
      call.run([&](const ops::Context& context) { return ops::prepare_distances(context, call.view(x2, "x2"), p); }));
}

std::tuple<Tensor, Tensor> unit_rows(const Tensor& x, bool centres) {
  Call call(x);
  ops::UnitRows unit = call.run(
      [&](const ops::Context& context) { return ops::unit_rows(context, call.view(x, "the input"), centres); });
  return {tensor_of(std::move(unit.rows)), tensor_of(std::move(unit.inverse_norms))};
}

Tensor prepare_search(const Tensor& x2, const MaybeTensor& ptr2, double p, bool squared, int64_t form,
                      const MaybeTensor& scalings2) {
  Call call(x2);
  return tensor_of(call.run([&](const ops::Context& context) {
    return ops::prepare_search(context, call.view(x2, "x2"), call.view(ptr2, "ptr2"), p, squared, form,
                               call.view(scalings2, "the scalings"));
  }));
}

Tensor prepare_scalings(const Tensor& x2, bool centres) {
  Call call(x2);
  return tensor_of(call.run(
      [&](const ops::Context& context) { return ops::prepare_scalings(context, call.view(x2, "x2"), centres); }));
}

std::tuple<Tensor, Tensor> pairwise_backward(const Tensor& grad_output, const Tensor& x1, const MaybeTensor& x2,
                                             const MaybeTensor& distances, double p, bool allow_mm, bool squared,
                                             bool need1, bool need2, bool are_added) {
  Call call(x1);
  return tensors_of(call.run([&](const ops::Context& context) {
    return ops::cdist_backward(context, call.view(grad_output, "the gradient of the distances"), call.view(x1, "x1"),
                               call.view(x2, "x2"), call.view(distances, "the distances"), p, allow_mm, squared,
                               {need1, need2}, are_added);
  }));
}

std::tuple<Tensor, Tensor> cdist_backward(const Tensor& grad_output, const Tensor& x1, const Tensor& x2,
                                          const MaybeTensor& distances, double p, bool allow_mm, bool squared,
                                          bool need1, bool need2, bool are_added) {
  return pairwise_backward(grad_output, x1, x2, distances, p, allow_mm, squared, need1, need2, are_added);
}

std::tuple<Tensor, Tensor> knn(const Tensor& x1, const Tensor& x2, const MaybeTensor& lengths1,
                               const MaybeTensor& lengths2, int64_t k, double p, bool squared, bool exclude_self,
                               const MaybeTensor& ptr1, const MaybeTensor& ptr2, int64_t form,
                               const MaybeTensor& labels1, const MaybeTensor& labels2, const MaybeTensor& prepared2,
                               bool normalizes2, bool centres2, const MaybeTensor& scalings2) {
  Call call(x1);
  return tensors_of(call.run([&](const ops::Context& context) {
    return ops::knn(context,
                    {call.view(x1, "x1"),
                     call.view(x2, "x2"),
                     call.view(lengths1, "lengths1"),
                     call.view(lengths2, "lengths2"),
                     p,
                     squared,
                     form,
                     call.view(ptr1, "ptr1"),
                     call.view(ptr2, "ptr2"),
                     call.view(labels1, "labels1"),
                     call.view(labels2, "labels2"),
                     call.view(prepared2, "the prepared rows"),
                     {normalizes2, centres2, call.view(scalings2, "the scalings")}},
                    k, exclude_self);
  }));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> nearest_both(const Tensor& x1, const Tensor& x2, const MaybeTensor& lengths1,
                                                        const MaybeTensor& lengths2, double p, bool squared,
                                                        int64_t form) {
  Call call(x1);
  auto found = call.run([&](const ops::Context& context) {
    return ops::nearest_both(context, {call.view(x1, "x1"), call.view(x2, "x2"), call.view(lengths1, "lengths1"),
                                       call.view(lengths2, "lengths2"), p, squared, form});
  });
  return std::tuple_cat(tensors_of(std::move(found[0])), tensors_of(std::move(found[1])));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> radius(const Tensor& x1, const Tensor& x2, const MaybeTensor& cell,
                                                  const MaybeTensor& ptr1, const MaybeTensor& ptr2,
                                                  const MaybeTensor& pbc, int64_t periodic_axes, double r, double p,
                                                  bool exclude_self, std::optional<int64_t> k,
                                                  std::optional<int64_t> capacity, bool squared, int64_t form,
                                                  ScalarType rounded, const MaybeTensor& prepared2, bool normalizes2,
                                                  bool centres2, const MaybeTensor& scalings2) {
  Call call(x1);
  ops::Pairs found = call.run([&](const ops::Context& context) {
    return ops::radius(context, {call.view(x1, "x1"),
                                 call.view(x2, "x2"),
                                 call.view(ptr1, "ptr1"),
                                 call.view(ptr2, "ptr2"),
                                 call.view(cell, "cell"),
                                 call.view(pbc, "pbc"),
                                 int(periodic_axes),
                                 r,
                                 p,
                                 exclude_self,
                                 k,
                                 capacity,
                                 squared,
                                 form,
                                 row_of(rounded).dtype,
                                 call.view(prepared2, "the prepared rows"),
                                 {normalizes2, centres2, call.view(scalings2, "the scalings")}});
  });
  return {tensor_of(std::move(found.edge_index)), tensor_of(std::move(found.distances)),
          tensor_of(std::move(found.offsets)), tensor_of(std::move(found.shifts))};
}

Tensor pair_vectors(const Tensor& x1, const Tensor& x2, const Tensor& cell, const MaybeTensor& ptr1, const Tensor& rows,
                    const Tensor& cols, const Tensor& shifts) {
  Call call(x1);
  return tensor_of(call.run([&](const ops::Context& context) {
    return ops::pair_vectors(context, call.view(x1, "x1"), call.view(x2, "x2"), call.view(cell, "cell"),
                             call.view(ptr1, "ptr1"), call.view(rows, "the rows"), call.view(cols, "the columns"),
                             call.view(shifts, "the shifts"));
  }));
}

std::tuple<Tensor, Tensor> search_backward(const Tensor& x1, const Tensor& x2, const Tensor& grad_output1,
                                           const MaybeTensor& distances1, const Tensor& indices1,
                                           const MaybeTensor& grad_output2, const MaybeTensor& distances2,
                                           const MaybeTensor& indices2, double p, bool squared, bool need1,
                                           bool need2) {
  Call call(x1);
  const TensorView of_distances = call.view(grad_output1, "the gradient of the distances"),
                   indices = call.view(indices1, "the indices");
  return tensors_of(call.run([&](const ops::Context& context) {
    return ops::search_backward(context, call.view(x1, "x1"), call.view(x2, "x2"),
                                {{{&of_distances, call.view(distances1, "the distances"), &indices},
                                  {call.view(grad_output2, "the gradient of the distances"),
                                   call.view(distances2, "the distances"), call.view(indices2, "the indices")}}},
                                p, squared, {need1, need2});
  }));
}

std::tuple<Tensor, Tensor> pairs_backward(const Tensor& x1, const Tensor& x2, const Tensor& grad_output,
                                          const MaybeTensor& distances, const Tensor& edge_index, double p,
                                          bool squared, bool need1, bool need2) {
  Call call(x1);
  const TensorView of_distances = call.view(grad_output, "the gradient of the distances"),
                   indices = call.view(edge_index, "edge_index");
  return tensors_of(call.run([&](const ops::Context& context) {
    return ops::pairs_backward(context, call.view(x1, "x1"), call.view(x2, "x2"),
                               {&of_distances, call.view(distances, "the distances"), &indices}, p, squared,
                               {need1, need2});
  }));
}

std::tuple<Tensor, Tensor> cosine_backward(const Tensor& x1, const Tensor& x2, const Tensor& grad_output,
                                           const MaybeTensor& distances, const Tensor& indices, bool are_pairs,
                                           bool centres2, const MaybeTensor& scalings2, bool need1, bool need2) {
  Call call(x1);
  const TensorView of_distances = call.view(grad_output, "the gradient of the distances"),
                   chosen = call.view(indices, "the indices");
  return tensors_of(call.run([&](const ops::Context& context) {
    const TensorView side1 = call.view(x1, "x1"), side2 = call.view(x2, "x2");
    const Call::MaybeView values = call.view(distances, "the distances"),
                          scalings = call.view(scalings2, "the scalings");
    const ops::FoundLists found{&of_distances, values, &chosen};
    const ops::Normalizing normalizing2{true, centres2, scalings};
    return are_pairs ? ops::pairs_backward(context, side1, side2, found, 2, true, {need1, need2}, normalizing2)
                     : ops::search_backward(context, side1, side2, {found, {}}, 2, true, {need1, need2}, normalizing2);
  }));
}

Tensor rounded(const Tensor& distances, ScalarType type) {
  Call call(distances);
  return tensor_of(call.run([&](const ops::Context& context) {
    return ops::rounded(context, call.view(distances, "the distances"), row_of(type).dtype);
  }));
}

// Calls operation(call, context, inputs).
template <class Operation>
auto run_reduction(const Tensor& x1, const Tensor& x2, const Tensor& scale, const Tensor& v, int64_t profile, double p,
                   bool squared, Operation operation) {
  Call call(x1);
  const bool is_kernel = profile != int64_t(Profile::exponential);
  return call.run([&](const ops::Context& context) {
    return operation(call, context,
                     ops::ReductionInputs{call.view(x1, "x1"), call.view(x2, "x2"),
                                          call.view(scale, is_kernel ? "lengthscale" : "scale"),
                                          call.view(v, is_kernel ? "v" : "bias"), profile, p, squared});
  });
}

std::tuple<Tensor, Tensor> reduce(const Tensor& x1, const Tensor& x2, const Tensor& scale, const Tensor& v,
                                  int64_t profile, double p, bool squared) {
  return tensors_of(run_reduction(x1, x2, scale, v, profile, p, squared,
                                  [&](const Call&, const ops::Context& context, const ops::ReductionInputs& inputs) {
                                    if (x1.is_cpu()) ops::check_scale_values(inputs);
                                    return ops::reduce(context, inputs);
                                  }));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> reduce_backward(const Tensor& x1, const Tensor& x2, const Tensor& scale,
                                                           const Tensor& v, const Tensor& grad_output,
                                                           const Tensor& normalisers, int64_t profile, double p,
                                                           bool squared, int64_t needs) {
  auto gradients =
      run_reduction(x1, x2, scale, v, profile, p, squared,
                    [&](const Call& call, const ops::Context& context, const ops::ReductionInputs& inputs) {
                      return ops::reduce_backward(context, inputs, call.view(grad_output, "the gradient of the result"),
                                                  call.view(normalisers, "the normalisers"), needs);
                    });
  return std::apply([](auto&... gradient) { return std::tuple(tensor_of(std::move(gradient))...); }, gradients);
}

Tensor allocate(const Tensor& like, std::vector<int64_t> sizes, ScalarType type) {
  const DtypeRow row = row_of(type);
  require(row.dtype != Dtype::other, "no workspace has the type ", row.name);
  return tensor_of(Call(like).allocate(std::move(sizes), row.dtype));
}

// Python defines the schemas of these, beside their other rules.
void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("cdist", TORCH_BOX(&cdist<false>));
  library.impl("_cdist_widened", TORCH_BOX(&cdist<true>));
  library.impl("_pdist", TORCH_BOX(&pdist));
  library.impl("_pairwise", TORCH_BOX(&pairwise));
  library.impl("_unit_rows", TORCH_BOX(&unit_rows));
  library.impl("_cdist_backward", TORCH_BOX(&cdist_backward));
  library.impl("_knn", TORCH_BOX(&knn));
  library.impl("_nearest_both", TORCH_BOX(&nearest_both));
  library.impl("_radius", TORCH_BOX(&radius));
  library.impl("_pair_vectors", TORCH_BOX(&pair_vectors));
  library.impl("_rounded", TORCH_BOX(&rounded));
  library.impl("_search_backward", TORCH_BOX(&search_backward));
  library.impl("_pairs_backward", TORCH_BOX(&pairs_backward));
  library.impl("_cosine_backward", TORCH_BOX(&cosine_backward));
  library.impl("_reduce", TORCH_BOX(&reduce));
  library.impl("_reduce_backward", TORCH_BOX(&reduce_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cdist_safe, CPU, library) { register_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(torch_cdist_safe, CUDA, library) { register_kernels(library); }

// For the kernels of higher derivatives, which are written in Python, and for Index. No traced graph holds these.
STABLE_TORCH_LIBRARY(_torch_cdist_safe_native, library) {
  library.def("prepare_search(Tensor x2, Tensor? ptr2, float p, bool squared, int form, Tensor? scalings2) -> Tensor");
  library.def("prepare_scalings(Tensor x2, bool centres) -> Tensor");
  library.def("prepare_distances(Tensor x2, float p) -> Tensor");
  library.def("allocate(Tensor like, int[] sizes, ScalarType dtype) -> Tensor");
  library.def(
      "pairwise_backward(Tensor grad_output, Tensor x1, Tensor? x2, Tensor? distances, float p, bool allow_mm, "
      "bool squared, bool need1, bool need2, bool are_added=False) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_cdist_safe_native, CompositeExplicitAutograd, library) {
  library.impl("prepare_search", TORCH_BOX(&prepare_search));
  library.impl("prepare_scalings", TORCH_BOX(&prepare_scalings));
  library.impl("prepare_distances", TORCH_BOX(&prepare_distances));
  library.impl("allocate", TORCH_BOX(&allocate));
  library.impl("pairwise_backward", TORCH_BOX(&pairwise_backward));
}

}  // namespace cdist::bindings
