// The blind listening test. Its whole state is `votes`, which the browser keeps.
const questions = ["naturalness", "timbre"];
const trials = rowsOf("random sample")
  .map(row => ({ row, place: Math.random() }))
  .sort((a, b) => a.place - b.place)
  .map(({ row }) => row);
let votes = [], current;
try { votes = JSON.parse(localStorage[storageKey]); } catch { /* a first visit, or storage is turned off */ }

function nextTrial() {
  return trials.find(row => !votes.some(vote => vote.id === row.dataset.id));
}

// Shows this row's trial, or the result if there is none. Sides are drawn each time, so an undo reveals nothing.
function show(row) {
  try { localStorage[storageKey] = JSON.stringify(votes); } catch { /* the votes then last until a reload */ }
  for (const button of all("#undo, #save, #restart")) button.disabled = !votes.length;
  for (const audio of all("#trial audio")) audio.pause();
  $("#trial").reset();
  $("#answers").disabled = true;
  $("#trial").hidden = !row;
  $("#result").hidden = Boolean(row);
  for (const question of questions) $(`#${question}`).textContent = row ? "" : describe(question);
  if (!row) return;

  const [A, B] = Math.random() < 0.5 ? ["before", "after"] : ["after", "before"];
  current = { id: row.dataset.id, A, B };
  $("#trial-text").textContent = $(".text", row).textContent;
  $("#progress").textContent = `${votes.length + 1} of ${trials.length}`;
  for (const [player, side] of Object.entries({ prompt: "prompt", A, B })) {
    $(`#play-${player}`).src = $(`.${side} audio`, row).src;
    $(`[data-play=${player}]`).removeAttribute("data-played");
  }
}

// The share of decided votes that went to "after", with Wilson's 95% interval.
function tally(question) {
  const count = side => votes.filter(vote => vote[question] === side).length;
  const after = count("after"), before = count("before"), same = count("same");
  const n = after + before, z = 1.959964;
  if (!n) return { after, before, same, share: null, interval: null };
  const centre = (after + z * z / 2) / (n + z * z);
  const margin = z * Math.sqrt(after * before / n + z * z / 4) / (n + z * z);
  return { after, before, same, share: after / n, interval: [Math.max(0, centre - margin), Math.min(1, centre + margin)] };
}

function describe(question) {
  const { after, before, same, share, interval } = tally(question);
  const percent = x => `${Math.round(100 * x)}%`;
  const counts = `In ${question}: after ${after}, before ${before}, no preference ${same}.`;
  if (!interval) return counts;
  return `${counts} After wins ${percent(share)} of the decided votes (95% interval ${interval.map(percent).join(" to ")}).`;
}

for (const button of all("[data-play]")) {
  const audio = $(`#play-${button.dataset.play}`);
  button.onclick = () => {
    audio.currentTime = 0;
    audio.play().catch(() => {});  // it is cut off if another player starts first
  };
  audio.onplaying = () => {
    button.setAttribute("data-played", "");
    $("#answers").disabled = all("[data-played]").length < 3;
  };
}

$("#trial").onsubmit = event => {
  event.preventDefault();
  const form = new FormData(event.target), vote = { ...current };
  for (const question of questions) vote[question] = current[form.get(question)] ?? "same";
  votes.push(vote);
  show(nextTrial());
  $(nextTrial() ? "[data-play]" : "#result").focus();
};

$("#undo").onclick = event => {
  if (event.detail > 1) return;  // the second click of a double click
  const { id } = votes.pop();
  show(trials.find(row => row.dataset.id === id));
  $("[data-play]").focus();
};

$("#restart").onclick = () => {
  if (!confirm("Discard the votes in this browser?")) return;
  votes = [];
  show(nextTrial());
};

$("#save").onclick = () => {
  const saved = { ...about, complete: !nextTrial(), trials: trials.length };
  for (const question of questions) saved[question] = tally(question);
  const href = URL.createObjectURL(new Blob([JSON.stringify({ ...saved, votes }, null, 2)]));
  Object.assign(document.createElement("a"), { href, download: "votes.json" }).click();
};

show(nextTrial());
