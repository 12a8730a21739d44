const [kind, run, words, count] = ["kind", "run", "words", "count"].map((id) => document.getElementById(id));
const samples = [...document.querySelectorAll(".sample")];
function filter() {
  for (const sample of samples) {
    const matchesKind =
      kind.value === "misjudged" ? "misjudged" in sample.dataset : kind.value.split(" ").includes(sample.dataset.kind);
    sample.hidden =
      (kind.value && !matchesKind) ||
      (run.value && run.value !== sample.dataset.run) ||
      !sample.textContent.toLowerCase().includes(words.value.toLowerCase());
  }
  count.textContent = samples.filter((sample) => !sample.hidden).length;
}
for (const control of [kind, run, words]) control.addEventListener("input", filter);
filter();
