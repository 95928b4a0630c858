// Layer and instance normalization, as row-wise kernels.

// All arrays except x and y may be null.
ROWWISE_KERNEL(normalize) {
    await_earlier_kernels();
    float *y = args.outputs[0], *means = args.outputs[1], *variances = args.outputs[2],
          *scale = args.inputs[1], *bias = args.inputs[2];
    R::for_each_row(args, [&](R row) {
        auto x = row.load(args.inputs[0]);
        const float mean = row.reduce_mean([&](PackIndex i) { return x[i]; });
        const float variance =
            row.reduce_mean([&](PackIndex i) { return (x[i] - mean) * (x[i] - mean); });
        const float inverse_stddev = 1 / sqrtf(variance + args.epsilon);
        row.store(y, [&](PackIndex i) {
            return (x[i] - mean) * inverse_stddev * row.load_columns(scale, i, 1) +
                   row.load_columns(bias, i, 0);
        });
        row.store_scalar(means, mean);
        row.store_scalar(variances, variance);
    });
}

// If `scale` is not null, each thread group also sums the gradients of scale and bias over its
// rows, into its own row of outputs[1] and outputs[2]. That saves a second pass over x and dy.
ROWWISE_KERNEL(normalize_gradient) {
    await_earlier_kernels();
    float *dx = args.outputs[0], *means = args.inputs[2], *variances = args.inputs[3],
          *scale = args.inputs[4];
    const R group{u64(blockIdx.x) * blockDim.y + threadIdx.y, args.width, scale != nullptr};
    typename R::Fragment dscale, dbias;
    dscale.memory = group.get_pointer(args.outputs[1]);
    dbias.memory = group.get_pointer(args.outputs[2]);
    group.for_each_pack([&](PackIndex i) { dscale.set(i, 0), dbias.set(i, 0); });
    R::for_each_row(args, [&](R row) {
        auto dy = row.load(args.inputs[0]), x = row.load(args.inputs[1]);
        const float mean = row.load_scalar(means),
                    inverse_stddev = 1 / sqrtf(row.load_scalar(variances) + args.epsilon);
        // x_hat is the normalized input, and dx_hat its gradient.
        auto x_hat = [&](PackIndex i) { return (x[i] - mean) * inverse_stddev; };
        auto dx_hat = [&](PackIndex i) { return dy[i] * row.load_columns(scale, i, 1); };
        if (scale)
            row.for_each_pack([&](PackIndex i) {
                dscale.set(i, dscale[i] + dy[i] * x_hat(i));
                dbias.set(i, dbias[i] + dy[i]);
            });
        const float mean_gradient = row.reduce_mean(dx_hat);
        const float mean_product =
            row.reduce_mean([&](PackIndex i) { return dx_hat(i) * x_hat(i); });
        row.store(dx, [&](PackIndex i) {
            return (dx_hat(i) - mean_gradient - x_hat(i) * mean_product) * inverse_stddev;
        });
    });
    group.store(args.outputs[1], [&](PackIndex i) { return dscale[i]; });
    group.store(args.outputs[2], [&](PackIndex i) { return dbias[i]; });
}
