// Classification losses, as row-wise kernels. Their inputs are the predictions, the labels and, for
// a gradient, the gradient of each row's loss. A sparse label is the index of one column.

ROWWISE_KERNEL(softmax_cross_entropy) {
    await_earlier_kernels();
    float *loss = args.outputs[0], *logits = args.inputs[0];
    R::for_each_row(args, [&](R row) {
        auto labels = row.load_secondary(args.inputs[1]);
        Softmax<R, true> p(row, logits);
        const float log_sum = logf(p.exp_sum);
        auto compute_term = [&](float label, float x) {
            return apply_weight(label, log_sum - (x - p.max_logit));
        };
        row.store_scalar(
            loss, row.reduce_sum([&](PackIndex i) { return labels[i].zip(p.x[i], compute_term); }));
    });
}

ROWWISE_KERNEL(softmax_cross_entropy_gradient) {
    await_earlier_kernels();
    float *dx = args.outputs[0], *logits = args.inputs[0];
    R::for_each_row(args, [&](R row) {
        auto labels = row.load_secondary(args.inputs[1]);
        const float dloss = row.load_scalar(args.inputs[2]);
        Softmax<R> p(row, logits);
        row.store(dx, [&](PackIndex i) { return (p[i] - labels[i]) * dloss; });
    });
}

ROWWISE_KERNEL(cross_entropy) {
    await_earlier_kernels();
    R::for_each_row(args, [&](R row) {
        auto p = row.load(args.inputs[0]), labels = row.load(args.inputs[1]);
        auto compute_term = [](float label, float p) { return apply_weight(label, -logf(p)); };
        const float loss =
            row.reduce_sum([&](PackIndex i) { return labels[i].zip(p[i], compute_term); });
        row.store_scalar(args.outputs[0], loss);
    });
}

ROWWISE_KERNEL(cross_entropy_gradient) {
    await_earlier_kernels();
    R::for_each_row(args, [&](R row) {
        auto p = row.load(args.inputs[0]), labels = row.load(args.inputs[1]);
        const float dloss = row.load_scalar(args.inputs[2]);
        auto compute_term = [&](float label, float p) { return apply_weight(label, -dloss / p); };
        row.store(args.outputs[0], [&](PackIndex i) { return labels[i].zip(p[i], compute_term); });
    });
}

// The sparse label of one row.
template <class R> struct RowLabel {
    u64 column, offset;  // `offset` is into the matrix of predictions
    bool is_valid;

    __device__ RowLabel(const R &row, const RowwiseArgs &args, const float *labels) {
        column = row.is_active ? args.label_policy.to_class(labels[row.index]) : NO_CLASS;
        offset = row.index * args.label_policy.class_count + column;
        is_valid = column != NO_CLASS;
    }

    // Whether this thread stores the label's column in `Row::store`, so that it can overwrite it.
    __device__ bool is_owner() const {
        return is_valid && (column / R::PACK_LEN & (blockDim.x - 1)) == threadIdx.x;
    }
};

// The softmax of a row with a sparse label. A row without a valid label is not loaded.
template <class R> struct LabeledSoftmax {
    RowLabel<R> label;
    float logit;
    Softmax<R> p;

    __device__ LabeledSoftmax(const R &row, const RowwiseArgs &args)
        : label(row, args, args.inputs[1]),
          logit(label.is_valid ? args.inputs[0][label.offset] : 0),
          p(R{row.index, row.width, label.is_valid}, args.inputs[0]) {}
};

ROWWISE_KERNEL(sparse_softmax_cross_entropy) {
    await_earlier_kernels();
    R::for_each_row(args, [&](R row) {
        const LabeledSoftmax<R> softmax(row, args);
        const float loss = logf(softmax.p.exp_sum) - (softmax.logit - softmax.p.max_logit);
        row.store_scalar(args.outputs[0], softmax.label.is_valid ? loss : 0);
    });
}

ROWWISE_KERNEL(sparse_softmax_cross_entropy_gradient) {
    await_earlier_kernels();
    float *dx = args.outputs[0];
    R::for_each_row(args, [&](R row) {
        const float dloss = row.load_scalar(args.inputs[2]);
        LabeledSoftmax<R> softmax(row, args);
        Softmax<R> &p = softmax.p;
        if (softmax.label.is_valid) row.store(dx, [&](PackIndex i) { return p[i] * dloss; });
        else row.store(dx, [](PackIndex) { return typename R::Value(0); });
        if (softmax.label.is_owner())
            dx[softmax.label.offset] =
                (expf(softmax.logit - p.max_logit) * p.inverse_sum - 1) * dloss;
    });
}

// The next three access one element of each row, so they are launched with a `width` of 1. The
// output of a gradient is zero on entry.

ROWWISE_KERNEL(sparse_cross_entropy) {
    await_earlier_kernels();
    const float *p = args.inputs[0];
    R::for_each_row(args, [&](R row) {
        const RowLabel<R> label(row, args, args.inputs[1]);
        row.store_scalar(args.outputs[0], label.is_valid ? -logf(p[label.offset]) : 0);
    });
}

ROWWISE_KERNEL(sparse_cross_entropy_gradient) {
    await_earlier_kernels();
    const float *p = args.inputs[0], *dloss = args.inputs[2];
    R::for_each_row(args, [&](R row) {
        const RowLabel<R> label(row, args, args.inputs[1]);
        if (label.is_valid) args.outputs[0][label.offset] = -dloss[row.index] / p[label.offset];
    });
}

// The inputs are the labels and the one gradient of the mean loss.
ROWWISE_KERNEL(negative_log_likelihood_gradient) {
    await_earlier_kernels();
    const float gradient = -*args.inputs[1] / float(args.row_count);
    R::for_each_row(args, [&](R row) {
        const RowLabel<R> label(row, args, args.inputs[0]);
        if (label.is_valid) args.outputs[0][label.offset] = gradient;
    });
}
