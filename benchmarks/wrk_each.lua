-- Sends each body once, and ends the run at the last answer. Arguments: the content type, and the files of the bodies.
local ffi = require("ffi")
ffi.cdef("int getpid(void); int kill(int pid, int signal);")
local SIGINT, FOR_EVER_MS = 2, 1e9
local requests, made, allowed, answered = {}, 0, 0, 0

function init(args)
  wrk.headers["Content-Type"] = args[1]
  for index = 2, #args do
    local file = assert(io.open(args[index], "rb"))
    table.insert(requests, wrk.format("POST", nil, nil, file:read("*a")))
    file:close()
  end
end

function delay()
  allowed = allowed + 1
  return allowed <= #requests and 0 or FOR_EVER_MS
end

local function finish()
  wrk.thread:stop()
  ffi.C.kill(ffi.C.getpid(), SIGINT) -- nothing else ends the main thread's sleep
end

-- wrk calls this once before the run, to look at a request. Any further extra call replaces one that got no answer.
function request()
  made = made + 1
  if made > #requests + 1 then
    finish()
  end
  return requests[(made - 2) % #requests + 1]
end

function response()
  answered = answered + 1
  if answered == #requests then
    finish()
  end
end
