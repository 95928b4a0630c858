// Softmax and its logarithm, as row-wise kernels.

template <int V> __device__ Pack<V> compute_exp(Pack<V> x) {
    return x.map([](float value) { return expf(value); });
}

// Unless KEEPS_LOGITS is set, the exponentials replace the logits of a cached row in `x`.
template <class R, bool KEEPS_LOGITS = false> struct Softmax {
    typename R::Fragment x;
    float max_logit = 0, exp_sum = 1, inverse_sum = 1;

    __device__ Softmax(const R &row, float *logits) : x(row.load(logits, -FLOAT_INFINITY)) {
        // A padded row has a block to itself, so no other thread waits at a barrier.
        if (R::IS_PADDED && !row.is_active) return;
        if constexpr (R::CACHED) {
            const R padded = row.include_padding();
            max_logit = padded.reduce(-FLOAT_INFINITY, [&](PackIndex i) { return x[i]; }, Max());
            exp_sum = padded.reduce_sum([&](PackIndex i) {
                const auto exps = compute_exp(x[i] - max_logit);
                if (!KEEPS_LOGITS) x.set(i, exps);
                return exps;
            });
        } else {
            // One pass, which rescales the sum to each new maximum. A finite start keeps a batch
            // of negative infinities from giving NaN.
            float maximum = -0x1.fffffep127f, sum = 0;
            row.for_each_batch(x, -FLOAT_INFINITY, [&](Pack<BATCH_LEN> batch) {
                const float previous = maximum;
                maximum = fmaxf(maximum, batch.reduce(Max()));
                sum = sum * expf(previous - maximum) + compute_exp(batch - maximum).reduce(Add());
            });
            max_logit = R::reduce_threads(maximum, Max());
            exp_sum = R::reduce_threads(sum * expf(maximum - max_logit), Add());
        }
        inverse_sum = 1 / exp_sum;
    }
    __device__ auto operator[](PackIndex i) {
        static_assert(!KEEPS_LOGITS);
        return (R::CACHED ? x[i] : compute_exp(x[i] - max_logit)) * inverse_sum;
    }
};

ROWWISE_KERNEL(softmax) {
    await_earlier_kernels();
    float *y = args.outputs[0], *x = args.inputs[0];
    R::for_each_row(args, [&](R row) {
        Softmax<R> p(row, x);
        row.store(y, [&](PackIndex i) { return p[i]; });
    });
}

ROWWISE_KERNEL(softmax_gradient) {
    await_earlier_kernels();
    float *dx = args.outputs[0];
    R::for_each_row(args, [&](R row) {
        auto y = row.load_secondary(args.inputs[0]);
        auto dy = row.load(args.inputs[1]);
        const float dot_product = row.reduce_sum([&](PackIndex i) { return y[i] * dy[i]; });
        row.store(dx, [&](PackIndex i) { return y[i] * (dy[i] - dot_product); });
    });
}

ROWWISE_KERNEL(log_softmax) {
    await_earlier_kernels();
    float *y = args.outputs[0], *x = args.inputs[0];
    R::for_each_row(args, [&](R row) {
        Softmax<R, true> p(row, x);
        const float log_sum = logf(p.exp_sum);
        row.store(y, [&](PackIndex i) { return p.x[i] - p.max_logit - log_sum; });
    });
}

ROWWISE_KERNEL(log_softmax_gradient) {
    await_earlier_kernels();
    float *dx = args.outputs[0];
    R::for_each_row(args, [&](R row) {
        auto y = row.load_secondary(args.inputs[0]);
        auto dy = row.load(args.inputs[1]);
        const float dy_sum = row.reduce_sum([&](PackIndex i) { return dy[i]; });
        row.store(dx, [&](PackIndex i) { return dy[i] - compute_exp(y[i]) * dy_sum; });
    });
}
