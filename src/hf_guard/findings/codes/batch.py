"""The `batch.*` codes."""

from hf_guard.findings.codes.entry import Code, check_failed

_POLICY = "Follows `on_bad_batch`, before the forward pass."
_ONCE = "Warns once, after the opening batches, with the counts."

CODES: tuple[Code, ...] = (
    Code(
        "batch.id-out-of-range",
        "An input that indexes a table (token, type or position ids, boxes, codebooks) lies outside it. That is an "
        "`IndexError` on a CPU and a `device-side assert` on a GPU; XLA clamps the id and trains on.",
        _POLICY,
        "Use the model's own tokenizer, or call `model.resize_token_embeddings(len(tokenizer))` after adding tokens.",
    ),
    Code(
        "batch.label-out-of-range",
        "A label is neither a class of the head nor the value that the loss ignores, or a target of binary "
        "cross-entropy is outside 0 to 1.",
        _POLICY,
        "Number the classes from 0, set `num_labels` to match, and mark what should not count with -100.",
    ),
    Code(
        "batch.garbage",
        "An id, label or mask holds a value such as 139726224884016 on the host already: memory that was never "
        "written, or a pointer.",
        _POLICY,
        "Look for `torch.empty`, `np.empty`, a reused buffer or a wrong dtype in the dataset and the collator.",
    ),
    Code(
        "batch.too-long",
        "A row has more tokens than the model has positions. Models that run past their configured length, as rotary "
        "ones do, draw no finding.",
        _POLICY,
        "Tokenize with `truncation=True` and the `max_length` that the finding gives.",
    ),
    Code(
        "batch.mask-value",
        "An attention mask holds something other than 0, 1 or the rising segment numbers of packed rows.",
        _POLICY,
        "Pad the mask with 0, and check that no other field took its place.",
    ),
    Code(
        "batch.empty-row",
        "A row has a label, but its attention mask is all 0.",
        "Warns.",
        "Drop empty rows, and check that the mask is 1 for tokens and 0 for padding.",
    ),
    Code(
        "batch.shape",
        "Fields disagree in shape, carry a stray batch axis, or labels have another form than the loss takes.",
        f"{_POLICY} Where the loss only broadcasts labels against predictions, it warns.",
        "Pad and truncate all fields together, and do not pass `return_tensors='pt'` for single rows.",
    ),
    Code(
        "batch.dtype",
        "A field has a dtype that the model refuses, such as float class labels or float64 pixels.",
        _POLICY,
        "Cast it in the dataset or the collator. Class numbers are int64; other targets are float32.",
    ),
    Code(
        "batch.placeholders",
        "The number of image, video or audio placeholder tokens does not match the features in the batch.",
        _POLICY,
        "Prepare text and media in one call of the processor, and do not truncate into the placeholders.",
    ),
    Code(
        "batch.non-finite",
        "Pixels, audio, targets or another float input hold NaN or infinity, and the model does not filter them out.",
        _POLICY,
        "Drop or repair the rows. Look for a missing value, a division by a zero deviation or a log of 0.",
    ),
    Code(
        "batch.unreadable-row",
        "The dataset or the collator raised: on ragged rows, `None`, text where numbers belong, or a damaged file.",
        "Follows `on_bad_batch`, with the original error as the cause. An evaluation, or a stream that has ended, "
        "stops under `skip` too. In evaluation only `GuardedTrainer` sees it.",
        "Repair or drop the row that is named, or use a collator that pads the field.",
    ),
    Code(
        "batch.missing-column",
        "The collator or a dataset transform asks for a column that no row has, or the batch lacks the model's input, "
        "usually because "
        "`remove_unused_columns` dropped it.",
        "Stops the run, with the original error as the cause.",
        "Set `remove_unused_columns=False`.",
    ),
    Code(
        "batch.no-loss",
        "The model gives no loss, because it has no head or because the labels are not in the batch.",
        "`GuardedTrainer` says which of the two it is, and names the columns that Trainer dropped.",
        "Load the model with a head, and name the column of targets `labels`.",
    ),
    Code(
        "batch.corrupt-copy",
        "A field was sound on the host, and arrived as zeros or garbage on the device or in a DataParallel replica.",
        "Replaces the values before any table sees them and keeps the step from the weights. Then it stops the run, "
        "unless `on_bad_batch` is `skip` or `warn` and fewer than `max_bad_steps` steps in a row are hit.",
        "Test the GPUs' peer-to-peer copies and memory, and start the run with `torchrun` instead of DataParallel.",
    ),
    Code(
        "batch.no-labels",
        "Every label in the opening batches is -100.",
        _ONCE,
        "Check that truncation leaves the answer in, and that the collator finds the part to train on.",
    ),
    Code(
        "batch.eos-never-target",
        "Texts end in the end token, but it is also the padding token and is masked with it. The model never learns "
        "to stop.",
        _ONCE,
        "Give the tokenizer a padding token of its own, or mask labels by `attention_mask`.",
    ),
    Code(
        "batch.padding-as-target",
        "Padding has labels, so the loss rewards predicting it.",
        _ONCE,
        "Set the labels of padding to -100.",
    ),
    Code(
        "batch.shifted-twice",
        "The labels are already shifted by one token, and the model shifts them again.",
        _ONCE,
        "Pass `labels = input_ids`, unshifted.",
    ),
    Code(
        "batch.never-shifted",
        "With label smoothing, Trainer shifts the labels only for causal models that it knows by their class name. "
        "Any other, such as your subclass, learns to copy its input.",
        "Warns at the first step.",
        "Set `label_smoothing_factor=0`, or shift the labels in the collator.",
    ),
    Code(
        "batch.rows-skipped",
        "The total of rows that `on_bad_batch='skip'` left out.",
        "Warns at the end of training.",
        "Repair or drop the rows that the log names.",
    ),
    Code(
        "batch.too-many-skipped",
        "More than `max_skipped_share` of the training rows were skipped, so the result would mislead.",
        "Stops the run.",
        "Repair what the other findings name, or raise `max_skipped_share`.",
    ),
    check_failed("batch"),
)
