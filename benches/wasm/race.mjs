// node race.mjs TRACT RELAXED SIMD128 [WORD...]: checks and times three modules on the lines of cases.txt.

import { readFileSync } from "node:fs";
import { Contender } from "./contender.mjs";
import { problem } from "./problems.mjs";

const ROUNDS = 9;
const SAMPLE_MS = 2;
/** A contender whose samples have taken this long gets no more rounds. */
const PATIENCE_MS = 1500;

const modules = process.argv.slice(2, 5).map((path) => new WebAssembly.Module(readFileSync(path)));
const words = process.argv.slice(5);
const lines = readFileSync(new URL("cases.txt", import.meta.url), "utf8").split("\n");
const isWanted = (line) => /^\w/.test(line) && (words.length === 0 || words.some((word) => line.includes(word)));

/** A module's job for a problem, once its result is known to be right. */
function checked(module, { Output, outputs, expected, start }, label) {
  const contender = new Contender(module);
  const y = contender.place(new Output(outputs).fill(-1));
  const job = start(contender, y);
  job?.();
  const found = contender.view(Output, y, outputs);
  const wrong = job && expected.find(({ index, value, bound }) => !(Math.abs(found[index] - value) <= bound));
  if (wrong) throw new Error(`${label}: output ${wrong.index} is ${found[wrong.index]}, not ${wrong.value}`);
  return job;
}

/** V8 aligns spilled vectors to only 8 bytes, so a kernel's speed can depend on the depth of the stack. */
function deeper(words, run) {
  Reflect.apply(run, null, new Array(words).fill(0));
}

/** Each job's least milliseconds for a call. They take turns, so that all meet the same machine. */
function race(jobs) {
  const runners = jobs.map((job) => ({ job, calls: 1, best: Infinity, spent: 0 }));
  for (let round = 0; round < ROUNDS; round++) {
    for (const runner of runners.filter(({ job, spent }) => job && spent < PATIENCE_MS)) {
      const start = performance.now();
      deeper(round, () => {
        for (let call = 0; call < runner.calls; call++) runner.job();
      });
      const elapsed = performance.now() - start;
      runner.best = Math.min(runner.best, elapsed / runner.calls);
      runner.calls = Math.ceil(SAMPLE_MS / runner.best);
      runner.spent += elapsed;
    }
  }
  return runners.map(({ job, best }) => (job ? best : NaN));
}

const print = (name, ...cells) => console.log(name.padEnd(24) + cells.map((cell) => cell.padStart(10)).join(""));
const shown = (value) => (Number.isNaN(value) ? "-" : value.toFixed(2));

console.log(`V8 ${process.versions.v8}. Products in Gop/s, routines in elements a nanosecond.`);
print("case", "tract", "relaxed", "ratio", "simd128", "ratio");
for (const line of lines.filter(isWanted)) {
  const task = problem(line);
  const jobs = modules.map((module, index) => checked(module, task, `${line}, ${process.argv[2 + index]}`));
  const [peer, ...own] = race(jobs).map((ms) => task.work / ms / 1e6);
  print(line, shown(peer), ...own.flatMap((rate) => [shown(rate), shown(rate / peer)]));
}
