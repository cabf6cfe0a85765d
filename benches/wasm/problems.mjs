// The operands of each case, and the check of its result against arithmetic in f64.

let state = 1;
/** Seeded, from -1 to 1. */
function random() {
  state = (Math.imul(state, 1664525) + 1013904223) | 0;
  return state / 2 ** 31;
}

function filled(Type, length, scale = 1, middle = 0) {
  const values = new Type(length);
  for (let at = 0; at < length; at++) values[at] = middle + scale * random();
  return values;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** GGUF blocks: an f16 scale between 2⁻⁷ and 2⁻⁶, and then 32 quants. */
function blocks(count, size, quant) {
  const bytes = filled(Uint8Array, (count / 32) * size, 128, 128);
  for (let block = 0; block < bytes.length; block += size) bytes[block + 1] = 0x20 | (bytes[block + 1] & 3);
  const at = (index) => {
    const block = (index >> 5) * size;
    const scale = (1024 + 256 * (bytes[block + 1] & 3) + bytes[block]) * 2 ** -17;
    return scale * quant(bytes, block + 2, index & 31);
  };
  return { stored: bytes, at };
}

const plain = (stored) => ({ stored, at: (index) => stored[index] });

const WEIGHTS = {
  f32: (count) => plain(filled(Float32Array, count)),
  sgemm(count, k) {
    const stored = filled(Float32Array, count);
    return { stored, at: (index) => stored[(index % k) * (count / k) + Math.floor(index / k)] };
  },
  i8: (count) => plain(filled(Int8Array, count, 128.99)),
  q4_0: (count) => blocks(count, 18, (bytes, first, at) => ((bytes[first + (at & 15)] >> (at & 16 ? 4 : 0)) & 15) - 8),
  q8_0: (count) => blocks(count, 34, (bytes, first, at) => (bytes[first + at] << 24) >> 24),
};

/** `y[n][m] = x[n][k] * w[m][k]ᵀ`, of which some thousand outputs are checked. */
function product(kind, [m, k, n], exact) {
  const integer = kind === "i8";
  const w = WEIGHTS[kind](m * k, k);
  const x = integer ? filled(Uint8Array, n * k, 128, 128) : filled(Float32Array, n * k);
  // Of the root of the sum of squares. Activations that are rounded to 8 bits cost about 0.004.
  const tolerance = integer ? 0 : kind.startsWith("q") && !exact ? 0.03 : 1e-4;
  const expected = [];
  for (let index = m * n - 1; index >= 0; index -= Math.ceil((m * n) / 1000) | 1) {
    const [token, feature] = [Math.floor(index / m), index % m];
    let [value, squares] = [0, 0];
    for (let at = 0; at < k; at++) {
      const term = w.at(feature * k + at) * x[token * k + at];
      value += term;
      squares += term * term;
    }
    expected.push({ index, value, bound: tolerance * Math.sqrt(squares) });
  }
  return {
    work: 2 * m * k * n,
    Output: integer ? Int32Array : Float32Array,
    outputs: m * n,
    expected,
    start: (contender, y) => contender.product({ kind, m, k, n, exact }, w.stored, x, y),
  };
}

const EPSILON = 1e-5;
const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const elementwise = (formula) => (row) => row.map(formula);

/** By the series whose terms are all of one sign. */
function erf(x) {
  let total = 0;
  for (let n = 1, term = x; Math.abs(term) > 1e-12; n++) {
    total += term;
    term *= (2 * x * x) / (2 * n + 1);
  }
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * total;
}

const ROUTINES = {
  exp: elementwise(Math.exp),
  sigmoid: elementwise(sigmoid),
  tanh: elementwise(Math.tanh),
  silu: elementwise((x) => x * sigmoid(x)),
  "gelu-tanh": elementwise((x) => x * sigmoid(Math.sqrt(8 / Math.PI) * (x + 0.044715 * x ** 3))),
  erf: elementwise(erf),
  softmax(row) {
    const total = sum(row.map(Math.exp));
    return row.map((x) => Math.exp(x) / total);
  },
  "rms-norm"(row, weights) {
    const root = Math.sqrt(sum(row.map((x) => x * x)) / row.length + EPSILON);
    return row.map((x, at) => (x / root) * weights[at]);
  },
};

function routine(name, [rows, cols]) {
  const [x, weights] = [filled(Float32Array, rows * cols, 4), filled(Float32Array, cols)];
  const row = (_, index) => ROUTINES[name]([...x.subarray(index * cols, (index + 1) * cols)], weights);
  const values = Array.from({ length: rows }, row).flat();
  return {
    work: rows * cols,
    Output: Float32Array,
    outputs: rows * cols,
    expected: values.map((value, index) => ({ index, value, bound: 1e-4 * Math.abs(value) + 1e-6 })),
    start: (contender, y) => contender.routine({ name, rows, cols, epsilon: EPSILON }, x, weights, y),
  };
}

/** The problem of one line of cases.txt. */
export function problem(line) {
  const [name, ...words] = line.split(" ");
  const sizes = words.map(Number);
  return name in WEIGHTS ? product(name, sizes, words.includes("exact")) : routine(name, sizes);
}
