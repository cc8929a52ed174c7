#include "bindings/recording.h"

#include <stdexcept>
#include <string>
#include <utility>

namespace cdist {
namespace {

thread_local Recording* current = nullptr;

// Empty tensors have no address.
bool holds_all(const Addresses& known, const Addresses& wanted) {
  return std::all_of(wanted.begin(), wanted.end(), [&](uintptr_t address) {
    return address == 0 || std::find(known.begin(), known.end(), address) != known.end();
  });
}

}  // namespace

Recording::Scope::Scope(Recording& recording) : outer_(std::exchange(current, &recording)) {}
Recording::Scope::~Scope() { current = outer_; }
Recording* Recording::in_progress() { return current; }

bool Recording::bind(const Addresses& inputs, const Addresses& results) {
  Addresses all = inputs;
  all.insert(all.end(), results.begin(), results.end());
  if (step_count_ > kMaxSteps || !holds_all(all, used_) || !holds_all(used_, results)) return false;
  bound_ = std::move(all);
  return true;
}

void Recording::replay(const Addresses& addresses, uintptr_t workspace) const {
  if (bound_.empty() || addresses.size() != bound_.size()) {
    throw std::invalid_argument("the recording is bound to " + std::to_string(bound_.size()) + " tensors, but got " +
                                std::to_string(addresses.size()));
  }
  for (const auto& step : steps_) step(bound_, addresses, reinterpret_cast<void*>(workspace));
}

}  // namespace cdist
