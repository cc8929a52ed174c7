#include "cpu/reduction.h"

namespace cdist::cpu {
namespace {

// About as long as starting the threads.
constexpr int64_t kTaskPairs = 1 << 15;

Cut row_cut(const PairTerms& terms) { return {terms.rows, kTileRowBytes / size_of(terms.real)}; }

bool is_worth_threads(const PairTerms& terms, int64_t terms_per_pair) {
  return double(terms.batches * terms.rows * terms.cols) * (1 + double(terms_per_pair) / 8) > 2 * kTaskPairs;
}

template <class T, class Total>
void accumulate(const Accumulation& job, Range entries) {
  const T* const partials = static_cast<const T*>(job.partials);
  const Accumulation::KeptDim inner = job.kept_rank > 0 ? job.kept[0] : Accumulation::KeptDim{1, 0, 0, 0};
  for (int64_t entry = entries.begin; entry < entries.end;) {
    Accumulation::Place place = job.place_of(entry);
    for (const int64_t end = min(round_up(entry + 1, inner.size), entries.end); entry < end; ++entry) {
      Total total = job.is_first ? Total{} : Total::at(job.totals + place.total);
      if (job.terms > 0) total.add(Total::at(partials + place.partial));
      for (int64_t term = 1; term < job.terms; ++term)
        total.add(Total::at(partials + place.partial + job.offset_of(term)));
      job.is_last ? total.template finish<T>(job, place.output) : total.keep(job.totals + place.total);
      place = {place.partial + inner.partial_stride, place.total + inner.total_stride,
               place.output + inner.output_stride};
    }
  }
}

}  // namespace

int64_t choose_split_length(const RowSums& job) {
  constexpr int64_t kWantedTasks = 64;
  const Cut rows = row_cut(job.terms);
  const int64_t blocks = job.terms.batches * rows.count * ceil_div(job.channels(), kTileChannels);
  const int64_t length = ceil_div(job.terms.cols, max<int64_t>(kWantedTasks / blocks, 1));
  return round_up(max(length, kTaskPairs / rows.piece), kTileCols);
}

RowSumSchedule schedule_row_sums(const RowSums& job) {
  const Cut rows = row_cut(job.terms), channels{job.channels(), kTileChannels},
            splits{job.terms.cols, job.split_length};
  const int64_t tasks = job.terms.batches * rows.count * channels.count * splits.count;
  return {
      {is_worth_threads(job.terms, job.channels()), tasks, 0, 0, kReductionScratchBytes}, job, rows, channels, splits};
}

PairMapSchedule schedule_pair_map(const PairMap& job) {
  const PairTerms terms = transposed(job.terms);
  const Cut rows = row_cut(terms), cols{terms.cols, kTileCols};
  const bool threaded = is_worth_threads(terms, terms.matrix.data ? terms.values : terms.features);
  return {
      {threaded, terms.batches * rows.count * cols.count, 0, 0, kReductionScratchBytes}, terms, job.output, rows, cols};
}

AccumulationSchedule schedule_accumulation(const Accumulation& job) {
  const Cut entries{job.entries, max<int64_t>(kTaskPairs / (job.terms + 1), 1)};
  return {{true, entries.count, 0, 0, 0}, job, entries};
}

void accumulate_entries(const AccumulationSchedule& schedule, Worker& worker, Range tasks) {
  const Accumulation& job = schedule.job;
  const auto kernel = job.real == Dtype::float64
                          ? (job.is_logsumexp ? accumulate<double, LogTotal> : accumulate<double, PlainTotal>)
                          : (job.is_logsumexp ? accumulate<float, LogTotal> : accumulate<float, PlainTotal>);
  for (int64_t task = tasks.begin; task < tasks.end && !worker.is_interrupted(); ++task)
    kernel(job, schedule.entries.at(task));
}

}  // namespace cdist::cpu
