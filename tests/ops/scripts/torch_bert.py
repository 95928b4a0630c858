"""BERT's pretraining step in PyTorch eager, in float32 without TF32."""

import torch
from torch.nn import functional as F


class TorchBert:
    """`weights` maps each parameter node of the Hetu `model` to its initial value."""

    def __init__(self, model, weights, options, device):
        torch.backends.cuda.matmul.allow_tf32 = False
        self.model, self.options, self.device = model, options, device
        self.weights = {
            node: torch.tensor(value, device=device, requires_grad=True)
            for node, value in weights.items()
        }

    def apply_linear(self, layer, x):
        return F.linear(x, self.weights[layer.weights], self.weights[layer.bias])

    def normalize(self, layer, x):
        scale, bias = self.weights[layer.scale], self.weights[layer.bias]
        return F.layer_norm(x, x.shape[-1:], scale, bias, 1e-12)

    def add_residual(self, block, x, residual):
        x = F.dropout(self.apply_linear(block.dense, x), self.options.dropout)
        return self.normalize(block.LayerNorm, x + residual)

    def apply_attention(self, block, x, mask):
        heads = (
            self.apply_linear(layer, x).unflatten(2, (self.options.head_count, -1)).transpose(1, 2)
            for layer in (block.query, block.key, block.value)
        )
        x = F.scaled_dot_product_attention(*heads, mask, self.options.dropout)
        return x.transpose(1, 2).flatten(2)

    def encode(self, tokens, segments, mask):
        block, mask = self.model.bert.embeddings, mask.bool()[:, None, None]
        x = F.embedding(tokens, self.weights[block.word_embeddings.weight])
        x = x + F.embedding(segments, self.weights[block.token_type_embeddings.weight])
        x = x + self.weights[block.position_embeddings.weight]
        x = F.dropout(self.normalize(block.LayerNorm, x), self.options.dropout)
        for layer in self.model.bert.encoder.layer:
            context = self.apply_attention(layer.attention.self, x, mask)
            x = self.add_residual(layer.attention.output, context, x)
            hidden = F.gelu(self.apply_linear(layer.intermediate.dense, x))
            x = self.add_residual(layer.output, hidden, x)
        return x

    def compute_loss(self, tokens, segments, mask, token_labels, sentence_labels):
        bert, heads = self.model.bert, self.model.cls
        x = self.encode(tokens, segments, mask)
        pooled = torch.tanh(self.apply_linear(bert.pooler.dense, x[:, 0]))
        loss = F.cross_entropy(self.apply_linear(heads.seq_relationship, pooled), sentence_labels)
        transform = heads.predictions.transform
        x = self.normalize(transform.LayerNorm, F.gelu(self.apply_linear(transform.dense_act, x)))
        table = self.weights[bert.embeddings.word_embeddings.weight]
        logits = F.linear(x.flatten(0, 1), table, self.weights[heads.predictions.decoder.bias])
        return loss + F.cross_entropy(logits, token_labels.flatten(), ignore_index=-1)

    def create_step(self, batch, **adam_options):
        """Returns a function that runs one Adam step on `batch` and returns the loss."""
        batch = [torch.tensor(array, device=self.device) for array in batch]
        adam = torch.optim.Adam(self.weights.values(), self.options.learning_rate, **adam_options)

        def run_step():
            adam.zero_grad()
            loss = self.compute_loss(*batch)
            loss.backward()
            adam.step()
            return loss.detach()

        return run_step
