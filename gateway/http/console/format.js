import * as json from "./json.js";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => WHOLE.format(number);
export const compact = (number) => SHORT.format(number);
export const rate = (number) => (number > 0 && number < 10 ? number.toFixed(1) : count(number));
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const plain = (value) => (typeof value === "string" ? value : json.stringify(value));
export const pairs = (values) =>
  Object.entries(values ?? {}).map(([key, value]) => `${key}=${plain(value)}`);
/** Spaces at either end of a name would not be seen. */
export const name = (text) => (text === text.trim() ? text : `"${text}"`);

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(number, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(number / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

export function duration(ms) {
  const units = [
    ["d", 86_400_000],
    ["h", 3_600_000],
    ["min", 60_000],
  ];
  const [unit, length] = units.find(([, each]) => ms >= 2 * each) ?? ["s", 1000];
  return `${Math.round(ms / length)} ${unit}`;
}

/** Sixteen bytes to a line: their offset, their values, and those that are printable. */
export function hexDump(bytes) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const printable = (byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".");
  const lines = [];
  for (let offset = 0; offset < bytes.length; offset += 16) {
    const part = [...bytes.subarray(offset, offset + 16)];
    const values = part.map((byte) => hex(byte, 2)).join(" ");
    lines.push(`${hex(offset, 4)}  ${values.padEnd(47)}  ${part.map(printable).join("")}`);
  }
  return lines.join("\n");
}

/** Every time is shown, and read, in this zone. */
export const ZONE = new Intl.DateTimeFormat().resolvedOptions().timeZone;

const two = (number) => String(number).padStart(2, "0");
const dayOf = (date) => `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())}`;
const clockOf = (date) =>
  [date.getHours(), date.getMinutes(), date.getSeconds()].map(two).join(":");

export const fullTime = (ms) => `${dayOf(new Date(ms))} ${clockOf(new Date(ms))} ${ZONE}`;

/** The broker's sentences give times in UTC. */
export const withLocalTimes = (sentence) =>
  sentence.replace(/(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC/g, (all, utc) => {
    const ms = parseTime(`${utc}Z`);
    return Number.isNaN(ms) ? all : fullTime(ms);
  });

/** With its date, unless that is today's. */
export function time(ms) {
  if (!ms) return "";
  const date = new Date(ms);
  return dayOf(date) === dayOf(new Date()) ? clockOf(date) : `${dayOf(date)} ${clockOf(date)}`;
}

/** The milliseconds of a date with an optional time and offset, or NaN. */
export function parseTime(text) {
  const shape = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|[+-]\d\d:\d\d)?)?$/;
  const [, day, clock = "00:00", offset = ""] = text.match(shape) ?? [];
  // JavaScript reads a date alone as UTC, and takes 31 February for a day in March.
  const exists = dayOf(new Date(`${day}T12:00`)) === day;
  return exists ? Date.parse(`${day}T${clock}${offset}`) : Number.NaN;
}
