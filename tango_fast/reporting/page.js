const ids = ["kind", "first", "last", "source", "run", "words", "count", "filters"];
const [kind, first, last, source, run, words, count, filters] = ids.map((id) => document.getElementById(id));
const samples = [...document.querySelectorAll(".sample")];
// The search covers the problem and what the models wrote, and not the page's own labels.
const texts = samples.map((sample) =>
  [...sample.querySelectorAll("dd.text, td .text")].map((part) => part.textContent.toLowerCase()).join("\n"),
);

function matches(data, text) {
  const step = Number(data.step);
  return (
    (!kind.value || (kind.value === "misjudged" ? "misjudged" in data : kind.value.split(" ").includes(data.kind))) &&
    Number(first.value) <= step &&
    step <= Number(last.value) &&
    (!source.value || source.value === data.source) &&
    (!run.value || run.value === data.run) &&
    text.includes(words.value.toLowerCase())
  );
}

function filter(event) {
  // One end of the range of steps pushes the other along, so that the range is never empty.
  if (first.selectedIndex > last.selectedIndex) {
    if (event?.target === last) first.value = last.value;
    else last.value = first.value;
  }
  samples.forEach((sample, index) => (sample.hidden = !matches(sample.dataset, texts[index])));
  count.textContent = samples.filter((sample) => !sample.hidden).length;
}

filters.addEventListener("input", filter);
window.addEventListener("pageshow", filter); // By then the browser has restored the controls of a reloaded page.
