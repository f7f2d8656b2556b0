// Numbers and times, for a person.

/** @type {(count: number) => string} */
export function bytes(count) {
  const unit = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4)
  return `${Number((count / 1024 ** unit).toFixed(1))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][unit]}`
}

/** @type {(item: {cpuCount: number, memoryMB: number}) => string} */
export const size = ({ cpuCount, memoryMB }) => `${cpuCount} vCPU, ${bytes(memoryMB * 2 ** 20)}`

/** @type {(count: number) => string} */
export const milliseconds = (count) => `${Number(count.toPrecision(3)).toLocaleString()} ms`

/** @type {(count: number, noun: string, plural?: string) => string} */
export const counted = (count, noun, plural = `${noun}s`) => `${count.toLocaleString()} ${count === 1 ? noun : plural}`

const RELATIVE = new Intl.RelativeTimeFormat('en', { style: 'short' })
/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [['day', 86400e3], ['hour', 3600e3], ['minute', 60e3]]

/** @type {(time: string) => string} */
export function relative(time) {
  const ahead = Date.parse(time) - Date.now()
  const unit = UNITS.find(([, length]) => Math.abs(ahead) >= length)
  if (!unit) return ahead > 5000 ? 'in under a minute' : 'just now'
  return RELATIVE.format(Math.round(ahead / unit[1]), unit[0])
}

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: 'medium', hourCycle: 'h23' })

/** @type {(time: string | number) => string} */
export const clock = (time) => CLOCK.format(new Date(time))

/**
 * Shows the characters that could hide or reorder a guest's text as escapes. Line breaks and tabs stay.
 * @type {(text: string) => string}
 */
export const visible = (text) =>
  text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, '0')}`)
