// A module behind the yardstick's `contender.h` and the operator benchmark's `operator.h`.

const PAGE = 1 << 16;

export class Contender {
  /** A fresh instance, so that no case inherits another's heap. */
  constructor(module) {
    this.exports = new WebAssembly.Instance(module).exports;
    this.exports.initialize?.();
  }

  /** Copies a typed array to pages of its own, which the module's allocator never sees, and gives their address. */
  place(values) {
    const address = this.exports.memory.grow(Math.ceil(values.byteLength / PAGE)) * PAGE;
    this.view(values.constructor, address, values.length).set(values);
    return address;
  }

  view(Type, address, length) {
    return new Type(this.exports.memory.buffer, address, length);
  }

  #text(text) {
    return this.place(new TextEncoder().encode(`${text}\0`));
  }

  /** The function that runs a job, or null if the module has none for it. Each field is a 32-bit word. */
  #job(family, fields) {
    const [job, run] = [this.exports[`${family}_prepare`](this.place(Uint32Array.from(fields))), this.exports[`${family}_run`]];
    return job ? () => run(job) : null;
  }

  product({ kind, m, k, n, exact }, w, x, y) {
    const names = [this.#text(exact ? "exact" : "fast"), this.#text(kind)];
    const buffers = [this.place(w), w.byteLength, this.place(x), y];
    const strides = [...(kind === "sgemm" ? [1, m] : [k, 1]), k, 1, m, 1];
    return this.#job("yard", [...names, m, k, n, 1, ...buffers, ...strides, n * k, n * m]);
  }

  routine({ name, rows, cols, epsilon }, x, weights, y) {
    const tensor = (address, height) => [address, this.#text("f32"), 2, height, cols, 0, 0];
    const inputs = [...tensor(this.place(x), rows), ...tensor(this.place(weights), 1), ...tensor(y, 0)];
    const setting = Uint32Array.of(this.#text("epsilon"), 0, ...new Uint32Array(Float64Array.of(epsilon).buffer));
    return this.#job("operator", [this.#text(name), this.#text(""), 1, ...inputs, ...tensor(y, rows), this.place(setting), 1]);
  }
}
