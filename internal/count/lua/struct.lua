-- Redis has the struct library. For miniredis, this stands in for the formats that are used:
-- little-endian, with B, H and I for 1, 2 and 4 bytes, d for a double that is a whole number,
-- and c with a length for a string.
local struct = rawget(_G, 'struct') or (function()
  local sizes, byte, char, floor = {B = 1, H = 2, I = 4, d = 8, c = 0}, string.byte, string.char, math.floor
  return {
    pack = function(format, ...)
      local fields, out, i = {...}, {}, 0
      for letter in string.gmatch(format, '%a') do
        i = i + 1
        local size, n, exponent = sizes[letter], fields[i], 0
        if letter == 'c' then out[#out + 1] = n end
        if size == 8 and n > 0 then -- 52 bits behind an implied 1, then the exponent
          local fraction, power = math.frexp(n)
          n, exponent = (fraction * 2 - 1) * 2 ^ 52, (power + 1022) * 16
        end
        for b = 1, size do
          if b == 7 then n = n + exponent end
          out[#out + 1] = char(n % 256)
          n = floor(n / 256)
        end
      end
      return table.concat(out)
    end,
    unpack = function(format, text, at)
      local fields = {}
      at = at or 1
      for letter, length in string.gmatch(format, '(%a)(%d*)') do
        local size, n, exponent = tonumber(length) or sizes[letter], 0, 0
        assert(at + size - 1 <= #text, 'data string too short')
        for b = sizes[letter], 1, -1 do
          n = n * 256 + byte(text, at + b - 1)
          if b == 7 then
            exponent = floor(n / 16)
            n = 16 + n % 16
          end
        end
        if letter == 'd' then n = exponent > 0 and n * 2 ^ (exponent - 1075) or 0 end
        fields[#fields + 1] = letter == 'c' and string.sub(text, at, at + size - 1) or n
        at = at + size
      end
      fields[#fields + 1] = at
      return unpack(fields)
    end,
  }
end)()
