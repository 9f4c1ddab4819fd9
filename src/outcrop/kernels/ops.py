"""The operations that models are written in. Each call records launches; nothing runs until a device replays them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from outcrop.files.gguf import Quant
from outcrop.kernels import structs
from outcrop.kernels.args import PAGE
from outcrop.kernels.emitter import FLOAT_BYTES, Emitter
from outcrop.kernels.matmul import Matmul, Routing
from outcrop.kernels.memory import Array, ExpertFactors, Linear, Matrix, ceil_div
from outcrop.kernels.specs import (
    NO_EPILOGUE,
    ROW_RING_WINDOW,
    Activation,
    Angles,
    AttentionInput,
    AttentionSpec,
    Convolution,
    DeltaNetSpec,
    DeltaRule,
    Epilogue,
    HyperSpec,
    HyperWeights,
    IndexCache,
    IndexerInput,
    IndexerSpec,
    KvCache,
    LatentInput,
    MtpNorms,
    NgramNorms,
    Picks,
    Rope,
    SampleBuffers,
    SinkhornSpec,
    SinkhornWeights,
    cached_bytes,
    ring_pages,
)

SCORED_ROWS = 256  # The indexer's scores are held for this many rows at once.
CONV_TEAM_COLS = 256  # A team takes this many columns of a convolution that has no heads.
LOW_RANK_TEAM_ROWS = 16  # A team adds an adapter's share to this many rows.


@dataclass(frozen=True)
class Ops:
    """An operation says what is computed, the same for every device. Its emitter chooses the kernels and the grids.

    An array has a row for each token of the step. Those that operations return last until the enclosing `scope` ends.
    """

    emitter: Emitter
    size: Array  # It holds the number of rows in use.
    batch: structs.Batch | None = None  # Operations that use positions or state need it.
    sequences: int = 1  # The batch has at most this many.

    def new(self, cols: int) -> Array:
        return self.emitter.new(cols)

    def scope(self) -> AbstractContextManager[None]:
        """The arrays that are made inside are free again afterwards."""
        return self.emitter.buffers.scope()

    def with_rows(self, rows: int, size: Array) -> Self:
        """Continues the same recording on another number of rows."""
        return replace(self, emitter=replace(self.emitter, rows=rows), size=size)

    # ---- Rows

    def unpack(self, packed: Array, quant: Quant, cols: int, copies: int = 1, gain: float = 1.0) -> Array:
        """Quantised rows in shared RAM as floats, times `gain`, and repeated `copies` times side by side."""
        emitter = self.emitter
        out = self.new(cols * copies)
        with self.scope():
            nbytes = emitter.rows * quant.nbytes(cols)
            on_device = emitter.buffers.take(nbytes)
            emitter.copy(packed, on_device, nbytes)
            args = structs.Unpack(
                size=self.size, source=on_device, codebooks=emitter.constants.codebooks, out=out, cols=cols, gain=gain
            )
            emitter.unpack(quant, args, copies)
        return out

    def insert_images(self, x: Array, embeddings: Array) -> None:
        """Replaces the rows of x that belong to images, in each copy that x has side by side."""
        args = structs.InsertImages(batch=self.batch, embeddings=embeddings, x=x, cols=embeddings.cols)
        self.emitter.insert_images(args, copies=x.cols // embeddings.cols)

    def gather(self, x: Array, index: Array) -> Array:
        out = self.new(x.cols)
        self.emitter.gather(structs.Gather(size=self.size, index=index, x=x, out=out, cols=x.cols))
        return out

    def sample(self, logits: Array, buffers: SampleBuffers) -> None:
        args = structs.Sample(
            size=self.size,
            samplers=buffers.samplers,
            adjustments=buffers.adjustments,
            masks=buffers.masks,
            logits=logits,
            scratch=self.new(3 * logits.cols + ceil_div(logits.cols, 32)),
            tokens=buffers.tokens,
            chances=buffers.probabilities,
            vocabulary=logits.cols,
        )
        self.emitter.sample(args)

    def score_experts(self, logits: Array, top_k: int, bias: Array | None, listed: Array | None) -> None:
        """Chooses by sqrt(softplus(logit)) + bias, or takes the `listed` ids. A softmax of the logits then agrees."""
        args = structs.ScoreExperts(
            size=self.size, logits=logits, listed=listed, bias=bias, experts=logits.cols, top_k=top_k
        )
        self.emitter.score_experts(args)

    # ---- Matmuls

    def matmul(
        self,
        x: Array,
        weights: Linear,
        out: Array | None = None,
        activation: Activation = Activation.NONE,
        inputs_ready: bool = False,
    ) -> Array:
        """activation(x) times the transposed weights. `inputs_ready` says that x is older than the previous launch."""
        if out is None:
            out = self.new(sum(matrix.rows for matrix in weights))
        self._multiply(Matmul(self.size, x, weights, out, activation, inputs_ready=inputs_ready))
        return out

    def _multiply(self, matmul: Matmul) -> None:
        """Does the matmul, and then applies its matrices' gains and adds their adapters' shares."""
        weights = matmul.weights
        lows = {low_rank: self.new(low_rank.down.rows) for low_rank in weights[0].low_ranks}
        self.emitter.matmul(replace(matmul, extras=tuple((low_rank.down, low) for low_rank, low in lows.items())))
        for matrix, part in zip(weights, matmul.out.split(*(matrix.rows for matrix in weights)), strict=True):
            self.epilogue(part, Epilogue(gains=matrix.gain))
        for low_rank, low in lows.items():
            args = structs.AddLowRank(
                size=self.size,
                slices=low_rank.slices,
                up=low_rank.up,
                scale=self.emitter.constants.adapter_scale(low_rank.adapter),
                low=low,
                y=matmul.out,
                team_rows=LOW_RANK_TEAM_ROWS,
            )
            self.emitter.add_low_rank(args, low_rank.slice_count)

    def add_pairs(self, y: Array, delta: Array, factors: ExpertFactors, routing: Routing) -> None:
        """Adds an adapter's share to the results of this device's experts."""
        args = structs.AddPairs(
            size=routing.pair_count,
            order=routing.routes.order,
            scale=self.emitter.constants.adapter_scale(factors.adapter),
            delta=delta,
            y=y.at(FLOAT_BYTES * factors.first_col),
            cols=delta.cols,
            gain=factors.gain,
        )
        self.emitter.add_pairs(args, self.emitter.rows * routing.top_k)

    def add_bias(self, x: Array, bias: Array) -> None:
        """Adds one vector to every row of x."""
        self.add_norm(x, replace(bias, stride=0), None, eps=0.0)

    def epilogue(self, y: Array, epilogue: Epilogue, routing: Routing | None = None) -> Array:
        """Works in place, and returns the columns that hold the result."""
        if epilogue == NO_EPILOGUE:
            return y
        args = structs.Epilogue(
            size=routing.pair_count if routing else self.size,
            order=routing.routes.order if routing else None,
            experts=routing.chosen if routing else None,
            y=y,
            biases=epilogue.biases,
            gains=epilogue.gains,
            cols=y.cols,
            gain_cols=y.cols // epilogue.gains.cols if epilogue.gains else 0,
            function=epilogue.function,
            limit=epilogue.limit,
        )
        self.emitter.epilogue(args, self.emitter.rows * (routing.top_k if routing else 1))
        return y.split(y.cols // 2)[0] if epilogue.gates else y

    def matmul_heads(self, x: Array, weights: Matrix, heads: int, out: Array) -> None:
        """Multiplies the start of each head of x by its own matrix, into the start of that head of `out`.

        `weights` is the first head's, and the others follow it. The rows of x and `out` must have no padding.
        """
        emitter = self.emitter
        take = emitter.buffers.take
        routes = structs.Routes(
            sizes=take(2 * FLOAT_BYTES),
            jobs=take(heads * (ceil_div(emitter.rows, emitter.job_tokens) + 1) * structs.Job.dtype.itemsize),
            order=take(heads * emitter.rows * FLOAT_BYTES),
            weights=None,
        )
        listing = structs.ListHeads(
            size=self.size, routes=routes, head_bytes=weights.nbytes, heads=heads, job_tokens=emitter.job_tokens
        )
        emitter.list_heads(listing)
        inputs = replace(x, cols=weights.cols, stride=x.stride // heads)
        outputs = replace(out, cols=weights.rows, stride=out.stride // heads)
        routing = Routing(routes, experts=heads, top_k=heads, input_per_token=False)
        emitter.matmul(Matmul(self.size, inputs, (weights,), outputs, routing=routing))

    def matmul_streams(self, x: Array, weights: Linear, out: Array) -> None:
        """x and out each hold several streams side by side. Each stream is multiplied by the same weights."""
        streams = x.cols // weights[0].cols
        sources = x.split(*[x.cols // streams] * streams)
        targets = out.split(*[out.cols // streams] * streams)
        for stream, (source, target) in enumerate(zip(sources, targets, strict=True)):
            self.matmul(source, weights, target, inputs_ready=stream > 0)

    # ---- Residual streams

    def add_norm(
        self,
        x: Array,
        delta: Array | None,
        weight: Array | None,
        eps: float,
        gain: float = 1.0,
        out: Array | None = None,
    ) -> Array:
        """Adds gain * delta to x in place. Returns rms_norm(x) * weight, or x if there is no weight."""
        out = x if weight is None else out or self.new(x.cols)
        args = structs.Norm(
            size=self.size,
            x=x,
            addend=delta,
            inject=None,
            out=out,
            weight=weight,
            cols=x.cols,
            streams=1,
            gain=gain,
            eps=eps,
        )
        self.emitter.norm(args)
        return out

    def hyper_add(self, spec: HyperSpec, x: Array, delta: Array, low: Array) -> None:
        """Adds delta to each stream of x in place, with the weights that the last `hyper_read` left in `low`."""
        self._hyper_norm(spec, x, delta, low, None)

    def hyper_read(self, spec: HyperSpec, x: Array, delta: Array | None, low: Array, weights: HyperWeights) -> Array:
        """Does `hyper_add` if there is a delta, and returns a gated mean of the normed streams. It overwrites `low`."""
        mixed = self.new(spec.width)
        with self.scope(), self.emitter.fusing():
            normed = self._hyper_norm(spec, x, delta, low, weights.norm)
            self.matmul(normed, weights.down, low)
            if weights.up[0].low_ranks:
                gate = self.new(normed.cols)
                self._multiply(Matmul(self.size, low, weights.up, gate, silu_gain=1 / spec.streams))
                self.emitter.mix_streams(self.size, normed, gate, mixed)
            else:
                self.emitter.hyper_mix(self.size, normed, low, weights.up, mixed)
        return mixed

    def _hyper_norm(self, spec: HyperSpec, x: Array, delta: Array | None, low: Array, weight: Array | None) -> Array:
        out = x if weight is None else self.new(spec.cols)
        _, write_weights = low.split(spec.rank, spec.streams)
        args = structs.Norm(
            size=self.size,
            x=x,
            addend=delta,
            inject=write_weights,
            out=out,
            weight=weight,
            cols=spec.width,
            streams=spec.streams,
            gain=1.0,
            eps=spec.eps,
        )
        self.emitter.norm(args)
        return out

    def read_streams(
        self, spec: SinkhornSpec, x: Array, weights: SinkhornWeights | None, norm: Array, mixes: Array
    ) -> Array:
        """Returns a mix of x's streams, normed, or without weights their mean. `write_streams` needs the `mixes`."""
        out = self.new(spec.width)
        if weights:
            self.matmul(x, weights.matrix, mixes)
        writes = weights is not None and weights.biases.cols == spec.mix_cols
        args = structs.ReadStreams(
            size=self.size,
            x=x,
            out=out,
            mixes=mixes if weights else None,
            scales=weights.scales if weights else None,
            biases=weights.biases if weights else None,
            weight=norm,
            cols=spec.width,
            rounds=spec.rounds if writes else 0,
            eps=spec.eps,
            norm_eps=spec.norm_eps,
        )
        self.emitter.read_streams(args)
        return out

    def write_streams(self, x: Array, delta: Array, mixes: Array) -> None:
        """Blends x's streams in place, and adds delta to each, as the last `read_streams` has decided."""
        self.emitter.write_streams(structs.WriteStreams(size=self.size, x=x, delta=delta, mixes=mixes, cols=delta.cols))

    def ngram_gate(self, x: Array, key: Array, value: Array, norms: NgramNorms, eps: float) -> Array:
        """Adds `value` to each stream of x, gated by how well the stream matches `key`. Returns that term, normed."""
        out = self.new(x.cols)
        args = structs.NgramGate(
            size=self.size,
            x=x,
            key=key,
            value=value,
            out=out,
            key_norm=norms.key,
            query_norm=norms.query,
            out_norm=norms.output,
            cols=value.cols,
            eps=eps,
        )
        self.emitter.ngram_gate(args, streams=x.cols // value.cols)
        return out

    # ---- Recurrent layers

    def add_convolved(self, target: Array, x: Array, convolution: Convolution) -> None:
        """target += silu(convolution(x))"""
        self._convolve(x, convolution, target, accumulate=True, head_cols=CONV_TEAM_COLS, unit_cols=0)

    def _convolve(
        self, x: Array, convolution: Convolution, out: Array, *, accumulate: bool, head_cols: int, unit_cols: int
    ) -> None:
        """Each head among the first `unit_cols` columns of the result is scaled to length 1."""
        args = structs.Conv(
            batch=self.batch,
            x=x,
            out=out,
            state=convolution.recent,
            taps=convolution.taps,
            cols=x.cols,
            width=convolution.taps.cols // x.cols,
            dilation=convolution.dilation,
            accumulate=accumulate,
            head_cols=head_cols,
            unit_cols=unit_cols,
        )
        self.emitter.conv(args)

    def delta_rule(self, spec: DeltaNetSpec, qkv: Array, beta: Array, alpha: Array, rule: DeltaRule) -> Array:
        """Writes each token's key and value into the state, and returns what its query then reads."""
        out = self.new(spec.value_cols)
        if rule.lowest is not None:
            decays = structs.ChannelDecays(
                size=self.size,
                x=alpha,
                rate=rule.rate,
                bias=rule.bias,
                cols=alpha.cols,
                head_cols=spec.key_dim,
                lowest=rule.lowest,
            )
            self.emitter.channel_decays(decays)
        args = structs.Delta(
            batch=self.batch,
            qkv=qkv,
            beta=beta,
            alpha=alpha,
            out=out,
            state=rule.state,
            rate=rule.rate,
            bias=rule.bias,
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            group=spec.group,
            per_channel=rule.lowest is not None,
        )
        self.emitter.delta(args, self.sequences)
        return out

    def delta_net(
        self, spec: DeltaNetSpec, inputs: Sequence[Array], convolution: Convolution, rule: DeltaRule, norm: Array
    ) -> Array:
        """A convolution, the delta rule, and a gated norm of each head. `inputs` are in the order of `spec.widths`."""
        qkv, gate, beta, alpha = inputs
        with self.emitter.fusing():
            convolved = self.new(qkv.cols)
            self._convolve(
                qkv, convolution, convolved, accumulate=False, head_cols=spec.key_dim, unit_cols=spec.qk_cols
            )
            out = self.delta_rule(spec, convolved, beta, alpha, rule)
            args = structs.GatedNorm(
                size=self.size, x=out, gate=gate, weight=norm, cols=spec.value_dim, silu=spec.silu_gate, eps=spec.eps
            )
            self.emitter.gated_norm(args, spec.value_heads)
        return out

    def mtp_inputs(self, embedded: Array, hidden: Array | None, last: Array, norms: MtpNorms, eps: float) -> Array:
        """[rms_norm(embedded) | rms_norm(the previous token's hidden state)], for each stream of that state.

        A sequence's first row finds that state in `last`, which is recurrent, and the others find it in `hidden`.
        """
        out = self.new(2 * last.cols)
        args = structs.MtpInputs(
            batch=self.batch,
            embedded=embedded,
            x=hidden,
            state=last,
            out=out,
            embedding_norm=norms.embedding,
            norm=norms.hidden,
            cols=embedded.cols,
            eps=eps,
        )
        self.emitter.mtp_inputs(args, streams=last.cols // embedded.cols)
        return out

    def save_last_row(self, x: Array, state: Array) -> None:
        """Makes each sequence's last row its recurrent state."""
        self.emitter.save_last_row(structs.SaveLastRow(batch=self.batch, x=x, state=state, cols=x.cols))

    # ---- Attention

    def angles(self, rope: Rope) -> Angles:
        out = self.new(2 * rope.frequencies.cols)
        if out.cols:
            self.emitter.angles(structs.Angles(batch=self.batch, rope=rope_args(rope), out=out, ahead=rope.ahead))
        return Angles(rope, out)

    def attend_sliding(self, angles: Angles, x: AttentionInput, sinks: Array | None) -> Array:
        """`store_kv` and `attend` for a layer with a sliding window."""
        spec = x.spec
        with self.sliding_window(x.cache, spec.window, spec.kv_heads, 2 * spec.head_dim) as window:
            queries = self.store_kv(angles, x, window)
            return self.attend(spec, x.cache, queries, None, sinks=sinks, window=window)

    def attend_before(self, spec: AttentionSpec, cache: KvCache, queries: Array) -> Array:
        """`attend` for the token after each row, without a key of its own. The rows must be in the cache already."""
        if not spec.window:
            return self.attend(spec, cache, queries, None)
        window = _window_args(cache, spec.window, spec.kv_heads, 2 * spec.head_dim)
        window.tokens = spec.window - 1
        return self.attend(spec, cache, queries, None, window=window)

    def keep_rows(self, x: Array, ring: KvCache) -> None:
        """Stores each row of x in a ring of rows, by its position."""
        with self.scope(), self.sliding_window(ring, ROW_RING_WINDOW, 1, x.cols) as window:
            self.emitter.keep_rows(structs.KeptRows(batch=self.batch, window=window, x=x, out=None, cols=x.cols))

    def join_kept_rows(self, x: Array, ring: KvCache) -> Array:
        """[x | what `keep_rows` has stored for the position before], for one token of each sequence."""
        out = self.new(2 * x.cols)
        window = _window_args(ring, ROW_RING_WINDOW, 1, x.cols)
        self.emitter.join_kept_rows(structs.KeptRows(batch=self.batch, window=window, x=x, out=out, cols=x.cols))
        return out

    @contextmanager
    def sliding_window(self, ring: KvCache, tokens: int, heads: int, cols: int) -> Iterator[structs.SlidingWindow]:
        """The step's keys, of `cols` numbers for each head, are stored inside. The ring takes them afterwards."""
        fresh_pages = self.emitter.rows // PAGE + 2 * self.sequences
        fresh = self.emitter.buffers.take(fresh_pages * _page_bytes(ring, heads, cols))
        window = _window_args(ring, tokens, heads, cols, fresh)
        keeping = structs.KeepWindow(batch=self.batch, window=window, kv_heads=heads)
        self.emitter.open_window(keeping, self.sequences)
        yield window
        self.emitter.close_window(keeping, self.sequences)

    def store_latent(self, angles: Angles, x: LatentInput, queries: Array | None) -> None:
        """Caches the latent vectors. It also scales the `queries`, and gives each head its rotated part from x."""
        spec = x.spec
        args = structs.RotateLatent(
            batch=self.batch,
            rope=rope_args(angles.rope),
            angles=angles.values,
            q=x.q,
            kv=x.kv,
            out=queries,
            norm=x.norm,
            cache=x.cache.pages,
            heads=spec.heads if queries else 0,
            rank=spec.latent_rank,
            q_step=x.q.cols // spec.heads,
            scale=spec.scale,
            eps=spec.eps,
        )
        self.emitter.rotate_latent(x.cache.quant, args)

    def store_kv(self, angles: Angles, x: AttentionInput, window: structs.SlidingWindow | None = None) -> Array:
        """Norms and rotates the queries and the keys, and caches the keys and the values. Returns the queries."""
        spec = x.spec
        q, k, v = x.qkv.split(*spec.widths)
        out = self.new(spec.heads * spec.head_dim)
        args = structs.Rotate(
            batch=self.batch,
            rope=rope_args(angles.rope),
            angles=angles.values,
            q=q,
            k=k,
            v=k if spec.values_are_keys else v,
            out=out,
            q_norm=x.norms.query if x.norms else None,
            k_norm=x.norms.key if x.norms else None,
            cache=x.cache.pages,
            mirror=self._mirror_args(x.cache),
            window=window,
            norms_values=spec.norms_values,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            dim=spec.head_dim,
            q_step=spec.query_stride,
            scale=spec.scale,
            temperature=spec.temperature,
            temperature_tokens=spec.temperature_tokens,
            eps=spec.eps,
        )
        self.emitter.rotate(x.cache.quant, args)
        return out

    def store_indexed_kv(self, angles: Angles, x: AttentionInput, index: IndexerInput) -> tuple[Array, Array]:
        """Does `store_kv`, and the same for an indexer. Returns the queries of both."""
        index_q, index_k = index.qk.split(*index.spec.widths)
        with self.emitter.fusing():
            queries = self.store_kv(angles, x)
            self._store_index_keys(angles.rope, index, index_k)
            index_queries = self.rotate_queries(angles, index.spec, index_q, index.norms.query, index.cache.quant)
        return queries, index_queries

    def _store_index_keys(self, rope: Rope, index: IndexerInput, k: Array) -> None:
        args = structs.IndexKeys(
            batch=self.batch,
            rope=rope_args(rope),
            x=k,
            state=index.cache.open_block,
            norm=index.norms.key,
            keys=index.cache.keys,
            dim=index.spec.head_dim,
            ratio=index.spec.block_tokens,
            eps=index.spec.eps,
        )
        self.emitter.index_keys(index.cache.quant, args)

    def rotate_queries(
        self, angles: Angles, spec: AttentionSpec | IndexerSpec, q: Array, norm: Array, key_type: Quant
    ) -> Array:
        """Norms and rotates queries that come without keys."""
        out = self.new(q.cols)
        args = structs.Rotate(
            batch=self.batch,
            rope=rope_args(angles.rope),
            angles=angles.values,
            q=q,
            k=None,
            v=None,
            out=out,
            q_norm=norm,
            k_norm=None,
            cache=None,
            mirror=None,
            window=None,
            norms_values=False,
            heads=spec.heads,
            kv_heads=0,
            dim=spec.head_dim,
            q_step=spec.head_dim,
            scale=1.0,
            temperature=0.0,
            temperature_tokens=1,
            eps=spec.eps,
        )
        self.emitter.rotate(key_type, args)
        return out

    def pick_blocks(self, spec: IndexerSpec, cache: IndexCache, queries: Array, weights: Array | None = None) -> Picks:
        """`weights` has a column for each head. Without it they count alike."""
        emitter = self.emitter
        blocks = self.new(spec.top_blocks)
        rows = min(emitter.rows, SCORED_ROWS)
        with self.scope():
            scores = emitter.buffers.rows(rows, cache.context // spec.block_tokens)
            for first_row in range(0, emitter.rows, rows):
                args = structs.IndexScores(
                    batch=self.batch,
                    q=queries,
                    scores=scores,
                    keys=cache.keys,
                    picks=blocks,
                    heads=spec.heads,
                    dim=spec.head_dim,
                    ratio=spec.block_tokens,
                    budget=spec.top_blocks,
                    first_row=first_row,
                    weights=weights,
                )
                score = emitter.weighted_index_scores if weights else emitter.index_scores
                score(cache.quant, args, rows)
                emitter.index_picks(args, rows, signed=weights is not None)
        return Picks(spec, blocks)

    def attend(
        self,
        spec: AttentionSpec,
        cache: KvCache,
        queries: Array,
        gate: Array | None,
        picks: Picks | None = None,
        sinks: Array | None = None,
        window: structs.SlidingWindow | None = None,
    ) -> Array:
        """Causal attention over the cache, or only over the picked blocks and the last, incomplete one.

        The queries come from `store_kv`. `gate` starts at the first head's gate, and has the spec's `query_stride`.
        """
        out = self.new(spec.heads * spec.value_dim)
        args = structs.Attend(
            batch=self.batch,
            q=queries,
            gate=gate,
            gate_step=spec.query_stride,
            out=out,
            cache=cache.pages,
            mirror=self._mirror_args(cache),
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            dim=spec.head_dim,
            value_dim=spec.value_dim,
            window=window,
            sinks=sinks,
            two_way=spec.two_way,
            picks=picks.blocks if picks else None,
            ratio=picks.spec.block_tokens if picks else 0,
            budget=picks.spec.top_blocks if picks else 0,
            # The emitter fills in the rest.
            partial=None,
            stats=None,
            splits=0,
            joined=False,
        )
        self.emitter.attend(cache.quant, args, self.sequences)
        return out

    def _mirror_args(self, cache: KvCache) -> structs.KvMirror | None:
        """A device that computes in RAM has no use for copies of what lies there."""
        mirror = cache.mirror
        if mirror is None or not self.emitter.capabilities.has_vram:
            return None
        return structs.KvMirror(
            cache=mirror.cache, tags=mirror.tags, claims=mirror.claims, cells=mirror.cells, ratio=mirror.ratio
        )


def _page_bytes(ring: KvCache, heads: int, cols: int) -> int:
    return PAGE * heads * cached_bytes(ring.quant, cols)


def _window_args(
    ring: KvCache, tokens: int, heads: int, cols: int, fresh: Array | None = None
) -> structs.SlidingWindow:
    """Without `fresh` pages, it serves only a step that reads the ring or appends to it."""
    page_bytes = _page_bytes(ring, heads, cols)
    return structs.SlidingWindow(
        ring=ring.pages, fresh=fresh, tokens=tokens, ring_pages=ring_pages(tokens), page_bytes=page_bytes
    )


def rope_args(rope: Rope) -> structs.Rope:
    return structs.Rope(
        frequencies=rope.frequencies,
        pairs=rope.frequencies.cols,
        adjacent=rope.adjacent,
        gain=rope.gain,
        row_pairs=rope.row_pairs,
        col_pairs=rope.col_pairs,
    )
